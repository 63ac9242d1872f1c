import os
import signal
import subprocess

import pytest

from testbed.local_job import CLI, NUMPY_SCRIPT, virtualflow, wait_for
from testbed.reference import finish_undisturbed
from virtualflow_cli.report.history import read_history


def share(status, worker):
    return next((entry.virtual_nodes for entry in status.workers if entry.name == f"job-{worker}"), 0)


def stands_by(status, worker):
    return status.membership.standby_ids == [worker] and not status.ledger.change


@pytest.mark.slow
def test_the_mapping_follows_speed_and_a_standby_comes_and_goes_without_changing_a_bit(local_job):
    job = local_job(script=NUMPY_SCRIPT, env={"UNEVEN": "1"}).start(2)
    number = job.wait_training(2).membership.number
    with (job.path / "watch").open("w") as screen:
        watch = subprocess.Popen([*CLI, "status", job.folder.path, "--watch"], stdout=screen)
    slow, pids = job.chief, job.pids
    [fast] = pids.keys() - {slow}

    job.tell(f"delay.{slow}", 0.2)
    job.wait(lambda status: share(status, slow) <= 2, "the slow worker to be relieved")
    status = job.wait(lambda s: (c := s.condition("Slow")) and c.reason == "UnevenWorkers", "an explanation")
    assert share(status, fast) >= 6 and status.membership.number == number

    job.tell(f"delay.{slow}", 0.9)
    status = job.wait(lambda s: stands_by(s, slow) and s.other_workers[0].speed, "a standby with a trial behind it")
    assert (status.phase, status.replicas, status.other_workers[0].state) == ("Running", 1, "Standby")
    assert status.condition("Slow").reason == "Standby"
    job.tell(f"delay.{slow}", 0.05)
    assert job.wait_training(2).resizes[-1].reason == "Recovered" and job.pids == pids

    # With nobody else left, a standby trains, from the leaver's state and not its own old one.
    job.tell(f"delay.{slow}", 0.9)
    job.wait(lambda status: stands_by(status, slow), "a standby again")
    left_at = job.wait_training(1, steps=3).resizes[-1].step
    os.kill(pids[fast], signal.SIGTERM)
    status = job.wait(lambda status: share(status, slow) == 8, "the standby to take over")
    assert status.resizes[-1].step >= left_at + 3

    # It also follows the job to its end.
    job.tell(f"delay.{slow}", 0.05)
    job.wait_training(2)
    job.tell(f"delay.{slow}", 0.9)
    job.wait(lambda status: stands_by(status, slow), "a standby once more")
    (job.control / "linger").touch()
    job.slow(False)
    wait_for(lambda: sum(map(len, job.notes("result").values())) == 2, "both workers' results")
    [ours], [theirs] = job.notes("result").values()
    (job.control / "linger").unlink()
    status = finish_undisturbed(job)
    assert ours == theirs and status.last_failure is None

    assert watch.wait(60) == 0
    shown = (job.path / "watch").read_text()
    assert "virtual nodes 0-3" in shown and "Standby" in shown and " left" in shown and status.digest in shown
    past = read_history(job.folder.store.read(), job.folder)
    assert past.metrics["loss"].by_step()[0].tolist() == list(range(1, status.step + 1))
    assert {(4, 4), (8,)} < {tuple(shares.counts) for shares in past.mappings}
    assert virtualflow("report", job.folder.path, "-o", job.path / "report.html").returncode == 0
    assert "(Recovered)" in (job.path / "report.html").read_text()
