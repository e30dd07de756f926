from functools import cache

import pytest

from tests.quantized.recipes import RECIPES, write_quantized


@pytest.fixture(scope="session")
def quantized(checkpoint, tmp_path_factory):
    """quantized(recipe) is written once and must not be changed. Its layer 3 is the MTP layer."""

    def write(recipe):
        return write_quantized(tmp_path_factory.mktemp(recipe), checkpoint("grouped", False, True), RECIPES[recipe])

    return cache(write)
