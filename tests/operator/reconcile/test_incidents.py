from datetime import timedelta

import pytest

from tests.operator.reconcile.world import World
from virtualflow_api.status import Phase
from virtualflow_operator.reconcile.view import Exit

OOM = Exit(137, reason="OOMKilled")


def crash_all(world, exit, at_once):
    for pod in list(world.pods.values()):
        pod.exit = pod.seen_exit = exit
        if not at_once:
            world.reconcile()
    world.reconcile()


@pytest.mark.parametrize("at_once", [True, False])
def test_workers_that_crash_together_are_one_failure_and_are_replaced_at_once(at_once):
    world = World(8).run()
    crash_all(world, Exit(255), at_once)

    assert (world.status.failures, sorted(world.pods)) == (1, list(range(8, 16)))
    assert world.run().status.replicas == 8


def test_a_script_that_always_fails_gets_as_many_tries_on_many_workers_as_on_one():
    for replicas in (1, 8):
        world = World(replicas, backoffLimit=3)
        while not world.run(1).status.finished:
            crash_all(world, Exit(1, "Boom"), at_once=True)
        assert (world.status.condition("Failed").reason, len(world.created)) == ("BackoffLimitExceeded", 4 * replicas)


def test_a_members_crash_counts_although_a_newcomers_came_just_before():
    world = World(1, backoffLimit=0).run()
    world.job.spec.replicas = 2
    world.reconcile()
    for id in (1, 0):
        world.pods[id].exit = world.pods[id].seen_exit = Exit(1)
        assert world.reconcile().keep_output[0] == id
    assert world.status.phase == Phase.FAILED


def kills_until_the_end(world, between, most=10):
    for kills in range(1, most + 1):
        assert world.run(40).status.failures == 0
        between()
        crash_all(world, OOM, at_once=False)
        if world.status.finished:
            return kills
        world.saved_step = world.step


@pytest.mark.parametrize("replicas", [1, 3])
def test_running_out_of_memory_every_time_ends_the_job_although_steps_pass(replicas):
    world = World(replicas, backoffLimit=2)
    assert kills_until_the_end(world, lambda: None) == 3
    failed = world.status.condition("Failed")
    assert failed.reason == "OOMKilled" and "Raise its memory limit" in failed.message


def test_a_slow_leak_does_not_end_the_job():
    world = World(1, backoffLimit=1)

    def wait():
        world.now += timedelta(hours=2)

    assert kills_until_the_end(world, wait, most=4) is None
