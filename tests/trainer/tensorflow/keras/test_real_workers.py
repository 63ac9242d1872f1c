"""A script with much of Keras in it keeps its bits in a job of real processes."""

import json
import sys
from pathlib import Path

import pytest

from testbed import processes
from testbed.local_job import wait_for

SCRIPT = Path(__file__).with_name("two_phase_script.py")


@pytest.mark.slow
def test_a_two_phase_script_keeps_its_bits_through_a_join_a_lost_chief_and_a_resumption(local_job, tmp_path):
    job = local_job(script=SCRIPT, virtual_nodes=3)
    holds = {name: job.control / f"hold-{name}" for name in ("epoch-three", "phase-two")}
    for hold in holds.values():
        hold.touch()
    job.start(1)
    plain = processes.run([sys.executable, SCRIPT], cwd=tmp_path)
    assert plain.returncode == 0, plain.stderr

    wait_for((job.control / "reached-epoch-three").exists, "epoch three")
    job.scale(2)
    assert 200 < job.wait_training(2).step < 300
    assert "reads and discards" not in job.log(max(job.pids))
    holds["epoch-three"].unlink()

    wait_for((job.control / "reached-phase-two").exists, "phase two")
    lost = job.chief
    job.kill(lost)
    assert 300 < job.wait_training(2, without=[lost]).step < 400

    # Everyone dies, so the next workers start from the checkpoint of the last resize.
    job.wait(lambda status: (status.checkpoint_step or 0) > 300, "a checkpoint of phase two")
    everyone = list(job.pids)
    job.kill(*everyone)
    job.wait_training(2, without=everyone)
    holds["phase-two"].unlink()
    job.finish()

    expected = json.loads((tmp_path / "notes.result.0").read_text())
    results = job.notes("result")
    assert job.status.digest == expected[-1]
    assert results and all(result == [expected] for result in results.values())
    [log] = job.folder.path.rglob("log.csv")
    assert log.read_text() == (tmp_path / "output" / "log.csv").read_text()
