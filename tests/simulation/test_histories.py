import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from testbed.simulation import old_bugs
from testbed.simulation.faults import KINDS
from testbed.simulation.history import History

ROOT = Path(__file__).parents[2]
PROVOKED_BY = {
    "donor-kept": ["evict"],
    "endless-drain": ["suspend", "lose_one_message"],
    "endless-last-step": ["lose_one_message"],
}


def simulate(*arguments, **environment):
    command = [sys.executable, "-m", "testbed.simulation", *arguments]
    return subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True, timeout=120)


def test_a_batch_of_histories_ends_well_and_meets_every_fault():
    counts = Counter()
    for seed in range(120):
        result = History(seed).run()
        assert result.violations == [], f"python -m testbed.simulation --replay {seed}"
        counts += result.counts
    mishaps = ["message lost", "message late", "message repeated", "message cut off", "write refused", "slow access"]
    mishaps += ["wrong result", "wrong worker dropped"]
    assert [name for name in KINDS + mishaps if not counts[name]] == []


def test_wrong_workers_are_caught_among_kills_and_resizes_and_no_sound_one_is():
    counts = Counter()
    for seed in range(60):
        result = History(seed, ["compute_wrongly", "kill", "resize"]).run()
        assert result.violations == [], f"seed {seed}"
        counts += result.counts
    assert counts["wrong worker dropped"] >= 5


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
def test_a_bug_that_is_put_back_is_found(bug):
    kinds = PROVOKED_BY[bug]
    with old_bugs.put_back(bug):
        seed = next(seed for seed in range(400) if History(seed, kinds).run().violations)
    assert History(seed, kinds).run().violations == []
    replay = simulate("--replay", str(seed), "--bug", bug, "--faults", *kinds)
    assert (replay.returncode, "VIOLATION" in replay.stdout) == (1, True)
