"""The reconcile's work, counted in lines run, which no busy machine changes."""

import sys

import pytest

from tests.operator.reconcile.world import KILLED, World


def lines_run(world):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        world.decide()
    finally:
        sys.settrace(before)
    return count


def halve(world):
    world.job.spec.replicas //= 2


def crash_half(world):
    for pod in list(world.pods.values())[::2]:
        pod.exit = pod.seen_exit = KILLED


def conclude_a_shrink(world):
    halve(world)
    world.run(1)


def grow(world):
    world.job.spec.replicas *= 2
    world.run(2, train=False)


@pytest.mark.parametrize(
    "change", [lambda world: None, halve, crash_half, conclude_a_shrink, grow, World.restart_operator]
)
def test_four_times_the_workers_take_no_more_than_four_times_the_work(change):
    work = []
    for size in (32, 128):
        world = World(size, virtualNodes=256).run(12)
        assert world.status.replicas == size
        change(world)
        work.append(lines_run(world))
    assert work[1] < 4.2 * work[0]
