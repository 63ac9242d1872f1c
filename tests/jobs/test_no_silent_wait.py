"""A job that waits says why, and one that cannot get on ends."""

from pathlib import Path

import pytest

from testbed.local_job import wait_for
from tests.harness.manual import ROOT

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).with_name("awkward_script.py")


@pytest.fixture
def awkward(local_job):
    def make(how, env=None, **spec):
        env = {"PYTHONPATH": str(ROOT), "AWKWARD": how, **(env or {})}
        return local_job(script=SCRIPT, virtual_nodes=4, env=env, **spec)

    return make


def test_a_worker_that_holds_the_gil_is_busy_and_not_dead(awkward):
    job = awkward("holds the lock", {"SECONDS": "9"}, silenceSeconds=2).start(1)
    assert "job-0 is alive, but too busy to answer" in job.wait_condition("NoProgress").message
    status = job.finish()
    assert (list(job.notes("held")), status.last_failure, status.condition("NoProgress")) == ([0], None, None)
    assert "WorkerSilent" not in job.events()


def test_one_that_holds_it_for_ever_counts_against_the_backoff_limit(awkward):
    job = awkward("holds the lock", {"SECONDS": "3600"}, silenceSeconds=2, stepDeadlineSeconds=3, backoffLimit=1)
    failed = job.start(1).finish(code=1).condition("Failed")
    assert failed.reason == "BackoffLimitExceeded" and "held Python's lock" in failed.message
    assert sorted(job.notes("held")) == [0, 1]


def test_a_script_that_hangs_outside_a_call_is_located_and_then_fails_the_job(awkward):
    job = awkward("hangs", progressDeadlineSeconds=4).start(1)
    line = next(number for number, text in enumerate(SCRIPT.read_text().splitlines(), 1) if text.endswith("# Here."))
    where = f"job-0 is running the script, outside a vf call, at awkward_script.py:{line}."
    assert where in job.wait_condition("NoProgress").message
    failed = job.finish(code=1).condition("Failed")
    assert failed.reason == "ProgressDeadlineExceeded" and where in failed.message


def test_a_newcomer_joins_a_script_that_is_slow_between_calls(awkward):
    job = awkward("slow between calls").start(1)
    job.wait(lambda status: status.step >= 40, "eight calls")
    job.scale(2)
    assert "the group pauses for it" in job.wait_condition("CatchingUp").message
    assert job.wait_training(2).last_failure is None


def test_a_newcomer_that_cannot_reach_its_peers_says_so_and_is_replaced(awkward):
    job = awkward("cut off").start(1)
    job.wait_training(1)
    job.scale(2)
    assert "Worker 1 gets no answer" in job.wait_condition("PeersUnreachable").message
    status = job.wait_training(2, without=[1])
    assert "gets no answer" in status.last_failure and status.failures == 0


def test_the_rpc_server_survives_messages_that_it_cannot_read(awkward):
    job = awkward("garbled").start(1)
    wait_for(lambda: job.all_pids() and job.log(0).count("could not be answered") == 3, "three errors")
    job.scale(2)
    assert job.wait_training(2).last_failure is None


def test_system_exit_with_a_code_is_a_crash(awkward):
    job = awkward("raises SystemExit").start(2)
    status = job.finish()
    assert list(job.notes("raised")) == [1]
    assert "job-1 exited with code 1:\nThe script ended with SystemExit(1)." in status.last_failure


def test_a_job_whose_last_checkpoint_cannot_be_written_does_not_succeed(awkward):
    job = awkward("loses its storage", backoffLimit=0).start(1)
    failed = job.finish(code=1).condition("Failed")
    assert "its results are not stored. A checkpoint could not be written" in failed.message


def test_a_failed_upload_blocks_neither_checkpoints_nor_other_files(awkward, tmp_path):
    stored = tmp_path / "stored"
    job = awkward("loses its output", checkpoint={"uri": f"remote://{stored}"}).start(1)
    assert "blocked could not be uploaded" in job.wait_condition("OutputNotStored").message
    job.wait(lambda status: status.checkpoint_step == 10, "the checkpoint")
    [obstacle] = stored.rglob("blocked")
    assert obstacle.with_name("draft.partial").read_text() == "kept"
    obstacle.rmdir()
    status = job.finish()
    assert (obstacle.read_text(), status.last_failure, status.condition("OutputNotStored").status) == (
        "kept too",
        None,
        "False",
    )
