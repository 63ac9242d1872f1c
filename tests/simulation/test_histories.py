import os
import subprocess
import sys
from collections import Counter
from itertools import accumulate
from pathlib import Path

import pytest

from testbed.simulation import old_bugs
from testbed.simulation.__main__ import main
from testbed.simulation.faults import KINDS
from testbed.simulation.history import History
from tests.harness.sampling import sweep

ROOT = Path(__file__).parents[2]
MISHAPS = ["message lost", "message late", "message repeated", "message cut off", "write refused", "slow access"]
MISHAPS += ["wrong result", "wrong worker dropped", "result fetched", "step finished alone"]


def simulate(*arguments, **environment):
    command = [sys.executable, "-m", "testbed.simulation", *arguments]
    return subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True, timeout=120)


def run_well(seed, kinds=()):
    result = History(seed, kinds).run()
    flags = f" --faults {' '.join(kinds)}" if kinds else ""
    assert result.violations == [], f"python -m testbed.simulation --replay {seed}{flags}"
    return result.counts


@pytest.mark.slow
def test_histories_end_well_until_they_have_met_every_fault_and_its_effects():
    """Which seed meets which fault changes with the code, so this goes on for as long as it must."""
    counts = Counter()
    for seed in range(400):
        if not (unmet := [name for name in KINDS + MISHAPS if not counts[name]]):
            break
        counts += run_well(seed)
    assert unmet == []


@pytest.mark.parametrize("batch", sweep(24, quick=[0], slow=[1, 2, 3, 4, 16]))
def test_a_batch_of_histories_ends_well(batch):
    for seed in range(1000 + 5 * batch, 1005 + 5 * batch):
        run_well(seed)


@pytest.mark.slow
def test_wrong_workers_are_caught_among_kills_and_resizes_and_no_sound_one_is():
    totals = accumulate(run_well(seed, ["compute_wrongly", "kill", "resize"]) for seed in range(100))
    assert any(counts["wrong worker dropped"] >= 5 for counts in totals)


@pytest.mark.slow
def test_a_seed_replays_exactly_in_any_process():
    History(1).run()  # What ran before must not matter.
    traces = ((seed, History(seed).run().trace) for seed in range(75, 100))
    seed, trace = next((seed, trace) for seed, trace in traces if sum("FAULT" in line for line in trace) > 2)
    assert trace != History(seed + 1).run().trace
    for hash_seed in "12":
        assert simulate("--replay", str(seed), PYTHONHASHSEED=hash_seed).stdout.splitlines() == [
            *trace,
            "The history passed.",
        ]


@pytest.mark.parametrize("bug", old_bugs.BUGS)
@pytest.mark.slow
def test_a_bug_that_is_put_back_is_found(bug, capsys):
    kinds = old_bugs.BUGS[bug].faults
    seeds = (seed for seed in range(600) if main(["--replay", str(seed), "--bug", bug, "--faults", *kinds]) == 1)
    seed = next(seeds, None)
    assert seed is not None and "VIOLATION" in capsys.readouterr().out
    run_well(seed, kinds)
