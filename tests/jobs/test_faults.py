import signal
from itertools import pairwise

import pytest

from testbed.local_job import NUMPY_SCRIPT, SCRIPT, is_running, wait_for
from testbed.reference import finish_undisturbed

SCRIPTS = [pytest.param(NUMPY_SCRIPT, id="numpy"), pytest.param(SCRIPT, id="keras", marks=pytest.mark.slow)]


@pytest.mark.parametrize("script", SCRIPTS)
def test_kills_at_every_point_leave_the_weights_of_plain_python(local_job, script):
    job = local_job(script=script, checkpoint={"claimName": "local", "everySeconds": 2}).start(3)
    job.wait_training(3)

    def replaced(*lost):
        job.wait_training(3, without=lost, steps=12)

    job.arm("exchange", job.chief)
    replaced(job.wait_fired("exchange"))

    # The chief's replacement dies with the state in hand, and the next one at the barrier.
    job.arm("copy", replacement := job.status.ledger.next_worker)
    job.arm("barrier", replacement + 1)
    job.arm("checkpoint", job.chief)
    lost = job.wait_fired("checkpoint")
    [torn] = (job.folder.path / "checkpoints").glob(f"*-worker-{lost}.*.partial-*")
    replaced(lost, job.wait_fired("copy"), job.wait_fired("barrier"))

    # The chief applies a step that another survivor misses, and the third member dies.
    ahead, behind, victim = job.pids
    job.arm("summed", behind, "miss")
    job.wait_fired("summed")
    wait_for(lambda: job.notes("step")[ahead][-1] > job.notes("step")[behind][-1], "the survivors to be a step apart")
    job.kill(victim)
    replaced(victim)

    two = list(job.pids)[:2]
    job.kill(*two)
    replaced(*two)

    leaver = job.chief
    job.kill(leaver, number=signal.SIGTERM)
    replaced(leaver)
    assert [(resize.to, resize.reason) for resize in job.status.resizes[-2:]] == [(2, "Preempted"), (3, "Replaced")]
    assert f"job-{leaver} " not in job.events()

    # Workers 9 and 10 are together, whose names sort otherwise than their ids.
    assert min(job.pids) < 10 <= max(job.pids)
    job.arm("save")
    status = finish_undisturbed(job)

    assert job.wait_fired("save") in job.notes("step")
    assert status.digest == (job.folder.path / "output/digest.txt").read_text()
    assert len({str(result) for result in job.notes("result").values()}) == 1
    assert "resuming from" not in "".join(map(job.log, range(status.ledger.next_worker)))
    jumps = {worker: {b - a for a, b in pairwise(steps)} - {1} for worker, steps in job.notes("step").items()}
    assert jumps[behind] == {2}
    assert set().union(*jumps.values()) == {2}
    assert not torn.exists()


@pytest.mark.slow
def test_frozen_and_hung_workers_are_replaced_but_a_slow_one_is_not(local_job):
    job = local_job(script=NUMPY_SCRIPT, silenceSeconds=4, stepDeadlineSeconds=10).start(2)
    job.wait_training(2)
    number = job.status.membership.number

    job.arm("step", 1, "dawdle")
    job.wait_fired("step")
    assert job.wait_training(2, steps=5).membership.number == number

    frozen, pid = job.chief, job.pids[job.chief]
    job.kill(frozen, number=signal.SIGSTOP)
    status = job.wait_training(2, without=[frozen])
    assert f"job-{frozen} has not answered for 4 s" in job.events()
    assert status.last_failure is None
    assert not is_running(pid)

    job.arm("step", job.chief, "hang")
    hung = job.wait_fired("step")
    status = job.wait_training(2, without=[hung])
    assert status.last_failure == f"job-{hung} spent more than stepDeadlineSeconds (10) on one step."

    finish_undisturbed(job)


@pytest.mark.slow
def test_a_newcomer_with_another_model_is_refused_and_the_job_goes_on(local_job):
    job = local_job().start(1)
    job.wait_training(1)
    (job.control / "wider").touch()
    job.scale(2)

    condition = job.wait_condition("WorkerRefused")
    assert condition.reason == "FingerprintMismatch"
    assert "differs from the rest of the job in: model" in condition.message
    status = finish_undisturbed(job)
    assert status.failures == 0


@pytest.mark.slow
def test_workers_with_other_numerics_keep_equal_weights(local_job):
    job = local_job().start(1)
    job.wait_training(1)
    (job.control / "two-threads").touch()
    job.scale(2)

    assert "differed in: threads" in job.wait_condition("NotReproducible").message
    job.wait_training(2, steps=12)
    assert len(job.notes("copy")[1]) < len(job.notes("step")[1]) / 2, "equal states were copied"
    (job.control / "drift.1").touch()
    job.wait_training(2, steps=3)
    (job.control / "linger").touch()  # The job would end with the chief's script, perhaps before the other's.
    job.slow(False)
    wait_for(lambda: len(job.notes("result")) == 2, "both workers' results")
    assert job.notes("drift")[1]
    wait_for(lambda: all(job.notes("result").values()), "the results to be written")
    assert job.notes("result")[0] == job.notes("result")[1]


def test_a_script_that_keeps_failing_fails_the_job_with_its_traceback(local_job):
    job = local_job(script=NUMPY_SCRIPT, backoffLimit=1)
    job.arm("step", 0, "raise")
    job.arm("step", 1, "raise")
    status = job.start(1).finish(code=1)

    failed = status.condition("Failed")
    assert (failed.reason, status.failures) == ("BackoffLimitExceeded", 2)
    assert failed.message.endswith("ZeroDivisionError: injected")
    assert "in after_step" in failed.message


def test_an_exception_that_comes_back_fails_the_job_at_the_second_try_with_a_short_traceback(local_job):
    job = local_job(script=NUMPY_SCRIPT, env={"VIRTUALFLOW_TRACEBACK_FILTERING": "on"})
    job.arm("step", 0, "raise")
    job.arm("step", 1, "raise")
    status = job.start(1).finish(code=1)

    failed = status.condition("Failed")
    assert (failed.reason, status.ledger.next_worker, job.events().count("Traceback")) == ("ScriptError", 2, 1)
    for text in (failed.message, job.log(1)):
        assert "in after_step" in text and "virtualflow/core" not in text


@pytest.mark.parametrize("code", ["import tensorfloww", "def ("])
def test_so_does_one_before_init(code, local_job, tmp_path):
    (script := tmp_path / "train.py").write_text(code)
    job = local_job(script=script)
    assert job.start(2).finish(code=1).condition("Failed").reason == "ScriptError"
    assert job.events().count('train.py", line 1') == 1


@pytest.mark.slow
def test_a_script_that_contradicts_its_job_fails_at_once(local_job):
    status = local_job(globalBatchSize=64).start(1).finish(code=1)

    message = status.condition("Failed").message
    assert "40" in message and "64" in message
    assert status.ledger.next_worker == 1
