"""Random programs train as in plain PyTorch."""

from collections import Counter

import pytest

from tests.trainer.torch.rows.programs import outcome


@pytest.mark.parametrize("seeds", [range(25), pytest.param(range(25, 100), marks=pytest.mark.slow)])
def test_random_programs_equal_a_plain_loop(seeds):
    outcomes = Counter(map(outcome, seeds))
    assert outcomes.keys() == {"apart", "meet", "whole"}
