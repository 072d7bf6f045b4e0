"""Sharing a test's cases between `make test` and `make test-all`."""

import pytest


def slow_except(cases, *quick):
    """Each loss compiles programs of its own, so `make test` runs one case for each path through the code."""
    assert set(quick) <= set(cases)
    return [
        case
        if case in quick
        else pytest.param(*case if isinstance(case, tuple) else [case], marks=pytest.mark.slow)
        for case in cases
    ]
