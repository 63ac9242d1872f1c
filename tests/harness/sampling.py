"""Keeping a few cases of a costly parametrization in `make test`, and leaving the others to the slow tests."""

import os

import pytest


def quick_cases(cases, *places):
    """Returns the cases for `parametrize`, with all marked as slow but those at these places."""
    return [
        case
        if place in places
        else pytest.param(*(case if isinstance(case, tuple) else [case]), marks=pytest.mark.slow)
        for place, case in enumerate(cases)
    ]


def sweep(count, quick, slow):
    """Returns the seeds for `parametrize`. Those that are in neither list run only under `make test-seeds`."""
    seeds = range(count) if os.environ.get("VIRTUALFLOW_TEST_ALL_SEEDS") else sorted([*quick, *slow])
    return [pytest.param(seed, marks=[pytest.mark.sweep] + [pytest.mark.slow] * (seed not in quick)) for seed in seeds]
