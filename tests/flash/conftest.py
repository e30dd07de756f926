import pytest

from tests.flash.checkpoint import TUNED, write_flash


@pytest.fixture(scope="session")
def flash(tmp_path_factory):
    """It must not be changed."""
    return write_flash(tmp_path_factory.mktemp("flash"))


@pytest.fixture(scope="session")
def wide_flash(tmp_path_factory):
    return write_flash(tmp_path_factory.mktemp("wide_flash"), **TUNED)
