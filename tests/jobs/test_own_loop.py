"""A script that owns its loop, in real processes: no body of the loop is broken off or run twice."""

from pathlib import Path

from testbed.numpy_training import own_loop
from testbed.numpy_training.script import Alone
from tests.jobs.test_numpy_job import ENVIRONMENT, VIRTUAL_NODES, train

SCRIPT = Path(__file__).with_name("own_loop_script.py")


def test_it_ends_undisturbed_through_a_grow_a_kill_a_missed_sum_and_a_shrink(local_job):
    expected = {}
    digest = own_loop.train(Alone(VIRTUAL_NODES), VIRTUAL_NODES, lambda *_: None, expected.__setitem__)
    job = local_job(script=SCRIPT, virtual_nodes=VIRTUAL_NODES, env=ENVIRONMENT)
    job.tell("until", 0)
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
    job.scale(2)
    job.wait_training(2, steps=0)
    job.tell("until", own_loop.STEPS)
    status = job.finish()

    assert (status.step, status.digest) == (own_loop.STEPS, digest)
    assert "job-0 was killed by SIGKILL" in status.last_failure
    assert (status.resizes[-1].from_, status.resizes[-1].to) == (3, 2)
    for ended in job.notes("step").values():
        steps = [step for step, _ in ended]
        assert steps == sorted(set(steps)) and all(expected[step] == after for step, after in ended)
    assert sorted(step for steps in job.notes("chief").values() for step in steps) == list(expected)

    # The survivors ran their shares of the broken sum, and then all of it between them, in a new group.
    nodes = job.notes("node")
    assert VIRTUAL_NODES < sum(nodes[worker].count([killed_in, 1]) for worker in (1, 2)) < 2 * VIRTUAL_NODES
    # The worker that was behind ran its share of the sum that it missed, and then all of it alone.
    assert VIRTUAL_NODES < nodes[1].count([missed_in, 0]) < 2 * VIRTUAL_NODES


def test_audits_are_refused_by_name(local_job):
    job = local_job(script=SCRIPT, virtual_nodes=VIRTUAL_NODES, env=ENVIRONMENT, audit={"everySteps": 1})

    assert "own loop cannot be rewound" in job.start(1).finish(code=1).condition("Failed").message
