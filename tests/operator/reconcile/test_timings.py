from datetime import timedelta

import pytest

from tests.operator.reconcile.world import World
from virtualflow_api.messages import StepTiming
from virtualflow_api.status import Grant
from virtualflow_operator.reconcile.view import Share


@pytest.fixture
def world():
    world = World(2, pool="gpus")
    world.share = Share(Grant(workers=2, reason="FullDemand", since=world.now))
    return world.run()


def report(world, *timings, number=None, total_steps=100):
    """Each argument holds a member's compute, exchange and step seconds. Returns the timings in the status."""
    for id, seconds in zip(world.status.membership.member_ids, timings, strict=True):
        named = dict(zip(("compute_seconds", "exchange_seconds", "step_seconds"), seconds, strict=True))
        world.pods[id].report.step_timing = StepTiming(
            number=number or world.status.membership.number, virtual_nodes=4, **named
        )
        world.pods[id].report.progress.total_steps = total_steps
        world.poll(id)
    world.reconcile()
    return [(t.workers, t.node_seconds, t.exchange_seconds, t.other_seconds) for t in world.status.timings]


def test_waiting_for_the_slowest_member_is_not_taken_for_the_exchange(world):
    assert report(world, (4, 0.5, 5), (2, 2.5, 5)) == [(2, 1, 0.5, 0.5)]


def test_a_pace_from_an_earlier_group_is_ignored(world):
    assert report(world, (4, 0.5, 5), (2, 2.5, 5), number=99) == []


def test_a_timing_is_replaced_only_when_it_is_old_and_clearly_wrong(world):
    first = report(world, (4, 0, 4), (4, 0, 4))
    assert report(world, (8, 0, 8), (8, 0, 8)) == first
    world.now += timedelta(minutes=2)
    assert report(world, (4.2, 0, 4.2), (4.2, 0, 4.2)) == first
    assert report(world, (8, 0, 8), (8, 0, 8)) == [(2, 2, 0, 0)]


def test_each_size_is_remembered_until_another_fit_begins(world):
    report(world, (4, 0, 4), (4, 0, 4))
    world.job.spec.replicas = 1
    for _ in range(6):
        world.run(1, train=False).train()
        for pod in world.pods.values():
            pod.report.progress.total_steps = 100
    assert report(world, (8, 0.1, 9)) == [(2, 1, 0, 0), (1, 1, 0, 1)]
    assert report(world, (16, 0, 16), total_steps=200) == [(1, 2, 0, 0)]
