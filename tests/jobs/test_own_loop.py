"""A script that owns its loop, in real processes: no body of the loop is broken off or run twice."""

import contextlib
import json
import os
from pathlib import Path

import pytest

from testbed.local_job import virtualflow, wait_for
from testbed.numpy_training import own_loop
from testbed.numpy_training.script import Alone
from tests.jobs.test_numpy_job import ENVIRONMENT, VIRTUAL_NODES, train
from virtualflow_cli.stored_run import find_run

SCRIPT = Path(__file__).with_name("own_loop_script.py")
EXPECTED = {}
DIGEST = own_loop.train(
    Alone(VIRTUAL_NODES), VIRTUAL_NODES, lambda *_: None, lambda step, model: EXPECTED.update({step: model.digest})
)


@pytest.fixture
def make_job(local_job):
    def make(until=own_loop.STEPS, env={}, **spec):  # noqa: B006
        job = local_job(script=SCRIPT, virtual_nodes=VIRTUAL_NODES, env=ENVIRONMENT | env, **spec)
        job.tell("until", until)
        return job

    return make


def finish_undisturbed(job):
    job.tell("until", own_loop.STEPS)
    status = job.finish()
    assert (status.step, status.digest) == (own_loop.STEPS, DIGEST)
    return status


def replay(job, step):
    result = virtualflow("replay", job.folder.path, "--step", step, "--json", env=os.environ | job.env)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout), result.stderr


def test_it_ends_undisturbed_through_a_grow_a_kill_a_missed_sum_and_a_shrink(make_job):
    job = make_job(until=0)
    train(job.start(1), until=2, workers=1)
    job.scale(3)
    grown = train(job, until=6, workers=3)

    job.arm("kill", 0, killed_in := grown.step + 2)
    job.tell("until", killed_in)
    assert job.wait_fired("kill") == grown.membership.chief == 0
    job.wait(lambda status: status.step >= killed_in, "the step of the kill")
    replaced = train(job, until=killed_in + 3, workers=3, without=[0])

    job.arm("miss", 1, missed_in := replaced.step + 2)
    job.tell("until", missed_in + 1)
    assert job.wait_fired("miss") == 1
    job.wait(lambda status: status.step > missed_in, "the step after the missed sum")

    # The others wait at the first sum of the next step when one of them is killed, and worker 2 has yet to begin it.
    job.arm("linger", 2, lingered_in := missed_in + 2)
    job.tell("until", lingered_in + 1)
    assert job.wait_fired("linger") == 2
    wait_for(lambda: [lingered_in + 1, 0] in job.notes("node")[1], "worker 1 to begin the next step")
    job.kill(3)
    job.wait(lambda status: status.step > lingered_in, "the step after the second kill")
    job.wait_training(3, without=[3], steps=0)
    job.scale(2)
    job.wait_training(2, steps=0)
    status = finish_undisturbed(job)

    assert "was killed by SIGKILL" in status.last_failure
    assert (status.resizes[-1].from_, status.resizes[-1].to) == (3, 2)
    for ended in job.notes("step").values():
        steps = [step for step, _ in ended]
        assert steps == sorted(set(steps)) and all(EXPECTED[step] == after for step, after in ended)
    assert sorted(step for steps in job.notes("chief").values() for step in steps) == list(EXPECTED)

    # The survivors ran their shares of the broken sum, and then all of it between them, in a new group.
    nodes = job.notes("node")
    assert VIRTUAL_NODES < sum(nodes[worker].count([killed_in, 1]) for worker in (1, 2)) < 2 * VIRTUAL_NODES
    # The worker that was behind ran only its share of the sum that it missed.
    assert nodes[1].count([missed_in, 0]) == VIRTUAL_NODES // 3
    assert "alone" not in job.log(1) + job.log(2)
    # A replay on one worker has every step's data and sums in common with the record, also where they were redone.
    for checkpoint in find_run(str(job.folder.path)).folder.local.glob("checkpoints/*"):
        checkpoint.unlink()
    assert f"All {own_loop.STEPS} replayed step(s) match" in replay(job, own_loop.STEPS)[1]
    assert len({each.data for each in find_run(str(job.folder.path)).steps.read(0).records.values()}) == own_loop.STEPS


@pytest.mark.slow
def test_a_newcomer_warms_up_on_one_node_and_replays_sums_before_the_group_waits_for_it(make_job):
    job, steps = make_job(until=0, env={"CATCH_UP_SECONDS": "60"}), iter(range(3, own_loop.STEPS))

    def step_until(condition):
        for step in steps:
            job.tell("until", step)
            job.wait(lambda status, step=step: status.step >= step, f"step {step}")
            with contextlib.suppress(TimeoutError):
                return wait_for(condition, "the newcomer", seconds=2)

    train(job.start(1), until=2, workers=1)
    job.tell("cold", "")
    job.scale(2)
    wait_for(lambda: (job.folder.logs / "worker-1.log").exists() and "catching up" in job.log(1), "the newcomer")
    step_until(lambda: job.notes("warm-up"))
    # The warm-up outlasts the members' patience, so the newcomer has to start again.
    job.tell("forget", "")
    for _ in range(2):
        step_until(lambda: True)
    (job.control / "forget").unlink()
    step_until(lambda: True)
    (job.control / "cold").unlink()
    step_until(lambda: "caught up with the group" in job.log(1))
    finish_undisturbed(job)

    first, *later = (step for step, _ in job.notes("step")[1])
    assert job.log(1).count("catching up, while") == 2 and "caught up with the group" in job.log(1)
    warm_ups = job.notes("warm-up")[1]
    assert warm_ups.count([first, 0]) == 1 and {step for step, _ in warm_ups} == {first}
    assert len(later) < own_loop.STEPS - first and job.notes("node")[1][0][0] - 1 in later
    assert all(EXPECTED[step] == after for step, after in job.notes("step")[1])
    assert job.notes("chief") == {0: list(EXPECTED)}


@pytest.mark.parametrize("workers", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_an_audit_names_a_worker_that_computes_wrongly_and_the_job_goes_back(make_job, workers):
    job = make_job(until=0, audit={"everySteps": 5})
    job.arm("wrong", 1, 7)
    job.start(workers).wait_training(workers, steps=0)
    status = finish_undisturbed(job)

    assert [(wrong.name, wrong.step) for wrong in status.wrong_workers] == [("job-1", 10)]


@pytest.mark.slow
def test_the_last_step_is_audited_and_a_sum_that_is_not_finite_is_made_again(make_job):
    job = make_job(until=0, audit={"everySteps": 100})
    job.arm("nan", 0, 3)
    job.arm("wrong", 1, own_loop.STEPS - 1)
    job.start(2).wait_training(2, steps=0)
    status = finish_undisturbed(job)

    assert "Step 3 was not finite, but was when it was run again" in job.log(0)
    assert [(wrong.name, wrong.step) for wrong in status.wrong_workers] == [("job-1", own_loop.STEPS)]


@pytest.mark.slow
@pytest.mark.parametrize("workers", [2, 3])
def test_the_last_step_is_audited_when_a_new_group_makes_its_sums(make_job, workers):
    job = make_job(until=0, audit={"everySteps": 100})
    job.arm("break", 1, own_loop.STEPS)
    job.start(workers).wait_training(workers, steps=0)
    status = finish_undisturbed(job)

    assert job.wait_fired("break") == 1 and "alone" not in job.log(1)
    assert [(wrong.name, wrong.step) for wrong in status.wrong_workers] == [("job-1", own_loop.STEPS)]


@pytest.mark.slow
@pytest.mark.parametrize("step", [7, own_loop.STEPS])
def test_a_wrong_worker_is_named_when_a_loss_leaves_a_pair_within_a_step(make_job, step):
    job = make_job(until=0, audit={"everySteps": 100})
    job.arm("kill", 2, step)
    job.arm("wrong-after-loss", 1, step)
    job.start(3).wait_training(3, steps=0)
    status = finish_undisturbed(job)

    assert job.wait_fired("kill") == 2
    assert [(wrong.name, wrong.step) for wrong in status.wrong_workers] == [("job-1", min(step + 1, own_loop.STEPS))]


@pytest.mark.slow
def test_a_worker_that_leaves_has_a_step_audited_first(make_job):
    job = make_job(until=0, audit={"everySteps": 100})
    job.arm("wrong", 1, 4)
    train(job.start(2), until=5, workers=2)
    job.scale(1)
    job.wait(lambda status: status.wrong_workers, "the verdict")

    assert [wrong.name for wrong in finish_undisturbed(job).wrong_workers] == ["job-1"]


@pytest.mark.slow
def test_an_audit_names_a_worker_whose_state_differs_from_most(make_job):
    job = make_job(until=0, audit={"everySteps": 100})
    job.arm("drift", 2, 6)
    job.start(3).wait_training(3, steps=0)

    assert [(wrong.name, wrong.step) for wrong in finish_undisturbed(job).wrong_workers] == [("job-2", 8)]


@pytest.mark.slow
def test_weights_that_one_worker_has_changed_stop_the_job_at_the_end_of_the_epoch(make_job):
    job = make_job(until=0)
    job.arm("drift", 1, 6)
    job.start(2).wait_training(2, steps=0)
    job.tell("until", own_loop.STEPS)
    failed = job.finish(code=1).condition("Failed")

    assert failed.reason == "WeightsMismatch" and "weights differ after step 8" in failed.message


@pytest.mark.slow
def test_a_worker_of_other_numerics_keeps_the_chiefs_weights(make_job):
    job = make_job(until=0)
    job.arm("other", 1, 3)
    job.start(2).wait_training(2, steps=0)

    assert finish_undisturbed(job).condition("NotReproducible")
    assert all(EXPECTED[step] != after for step, after in job.notes("step")[1] if step >= 3)


@pytest.mark.slow
def test_a_replay_shows_each_nodes_part_in_a_step_and_the_errors_of_a_step_that_crashes(make_job):
    finish_undisturbed(job := make_job().start(1))
    found, said = replay(job, 6)
    job.arm("raise", action=7)
    crashed, _ = replay(job, 7)

    assert "match the job's record" in said and (found["step"], found["epoch"]) == (6, 2)
    assert sum(node["loss"] for node in found["virtualNodes"]) == pytest.approx(found["loss"])
    assert [len(node["examples"]) for node in found["virtualNodes"]] == [4] * VIRTUAL_NODES  # Of two batches.
    assert {node["error"] for node in crashed["virtualNodes"]} == {"ZeroDivisionError: injected"}
