"""Marks for single cases of a parametrized test."""

import pytest


def slow(*values):
    """A case that a quick run without a GPU leaves out."""
    return pytest.param(*values, marks=pytest.mark.slow)
