import pytest

from tests.operator.reconcile.world import LEFT, World
from virtualflow_api.job import QUEUE_LABEL
from virtualflow_api.status import Grant
from virtualflow_operator.reconcile.view import Obstacle, Share

DEADLINE = 30


def seconds_until_it_fails(world):
    seconds = next(second for second in range(1, 100) if world.run(1).status.finished)
    assert world.status.condition("Failed").reason == "DeadlineExceeded"
    return seconds


def admit(world):
    for pod in world.pods.values():
        pod.gated = False
    return world


@pytest.fixture(params=[{QUEUE_LABEL: "research"}, {}], ids=["Kueue", "another gate"])
def queued(request):
    world = World(2, activeDeadlineSeconds=DEADLINE)
    world.job.metadata.labels, world.new_pods = request.param, {"gated": True}
    assert not world.run(100).status.finished and len(world.pods) == 2
    assert not (world.job.queue and world.status.start_time)
    return world


def test_the_clock_runs_once_one_worker_is_admitted(queued):
    queued.pods[0].gated = False
    assert seconds_until_it_fails(queued) == pytest.approx(DEADLINE, abs=1)


def test_the_clock_stands_still_while_a_preempted_job_is_back_in_its_queue(queued):
    for pod in admit(queued).run(20).pods.values():
        pod.disrupted, pod.exit = True, LEFT
    assert not queued.run(100).status.finished and sorted(queued.pods) == [2, 3]
    assert queued.decide().status == queued.status
    assert seconds_until_it_fails(admit(queued)) == pytest.approx(DEADLINE - 20, abs=1)


def test_the_clock_waits_for_a_pools_grant_and_for_its_room():
    world = World(2, activeDeadlineSeconds=DEADLINE)
    grant = Grant(workers=2, reason="FullDemand", since=world.now)
    for world.share in (Share(None), Share(grant, room=0)):
        assert not world.run(100).status.finished and not world.pods
    world.share = Share(grant)
    assert seconds_until_it_fails(world) == pytest.approx(DEADLINE, abs=1)


@pytest.mark.parametrize("refused", [False, True])
def test_a_pod_that_cannot_be_made_or_placed_is_not_queued(refused):
    world, obstacle = World(1, activeDeadlineSeconds=DEADLINE), Obstacle("Stuck", "for good")
    world.refuses, world.new_pods = obstacle if refused else None, {"obstacle": obstacle}
    assert seconds_until_it_fails(world) == pytest.approx(DEADLINE, abs=1)
