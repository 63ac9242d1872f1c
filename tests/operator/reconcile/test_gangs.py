import pytest

from tests.operator.reconcile.world import KILLED, LEFT, World
from virtualflow_api.job import QUEUE_LABEL


def queued(replicas, least):
    world = World(replicas, minReplicas=least)
    world.job.metadata.labels, world.new_pods = {QUEUE_LABEL: "research"}, {"gated": True}
    return world.run()


def gangs(world):
    """Of each pod, its gang's first worker."""
    return {id: (gang := world.placements[id].gang) and gang.first for id in world.pods}


def admit(world, *ids):
    for id in ids:
        world.pods[id].gated = False
    return world.run()


def test_with_a_floor_of_one_each_worker_waits_by_itself():
    world = queued(3, 1)
    assert gangs(world) == {0: None, 1: None, 2: None}
    assert admit(world, 1).status.replicas == 1


def test_further_workers_queue_only_once_the_gang_is_in():
    world = queued(4, 2)
    assert gangs(world) == {0: 0, 1: 0}
    assert gangs(admit(world, 0, 1)) == {0: 0, 1: 0, 2: None, 3: None}
    assert admit(world, 3).status.replicas == 3


@pytest.mark.parametrize(("exit", "gang"), [(KILLED, 0), (LEFT, None)])
def test_a_crashed_worker_is_replaced_on_the_gangs_quota_and_one_that_succeeded_is_not(exit, gang):
    world = admit(queued(2, 2), 0, 1)
    world.pods[1].exit = exit
    assert gangs(world.run()) == {0: 0, 2: gang}


def test_a_waiting_gang_that_loses_a_pod_or_is_too_large_is_made_anew():
    world = queued(3, 3)
    del world.pods[1]
    assert gangs(world.run()) == {3: 3, 4: 3, 5: 3}
    world.job.spec.replicas = 2
    assert gangs(world.run()) == {6: 6, 7: 6}


def test_a_preempted_gang_checkpoints_and_queues_again_as_a_gang():
    world = admit(queued(3, 2), 0, 1)
    for id in (0, 1):
        world.pods[id].disrupted = True
        world.run(1)
    world.run()
    first = min(world.pods)
    assert gangs(world) == {first: first, first + 1: first} and world.saved_step == world.step > 0
    assert world.status.failures == 0
