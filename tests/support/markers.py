"""Shorthand for marking one case of a parametrised test."""

import pytest


def slow_case(*values):
    """Return a case that only `make test-full` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)
