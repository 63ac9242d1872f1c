"""Keeping a few cases of a costly parametrization in `make test`, and leaving the others to the slow tests."""

import pytest


def quick_cases(cases, *places):
    """Returns the cases for `parametrize`, with all marked as slow but those at these places."""
    return [
        case
        if place in places
        else pytest.param(*(case if isinstance(case, tuple) else [case]), marks=pytest.mark.slow)
        for place, case in enumerate(cases)
    ]
