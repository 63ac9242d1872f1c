import pytest

from tests.operator.reconcile.world import World


def ready(world):
    return sorted(id for id, pod in world.pods.items() if pod.ready)


def seeing_nodes(replicas, **spec):
    world = World(replicas, **spec)
    world.new_pods = {"draining": False}
    return world.run()


def test_only_workers_that_hold_the_state_and_stay_are_ready():
    world = World(2).run()
    world.job.spec.replicas = 3
    assert ready(world.run(8, train=False)) == [0, 1]
    assert ready(world.run()) == [0, 1, 2]
    world.job.spec.replicas = 1
    assert ready(world.run(1, train=False)) == [0]


@pytest.mark.parametrize(
    ("world", "guarded"),
    [
        (lambda: World(2).run(), True),
        (lambda: seeing_nodes(1), False),
        (lambda: seeing_nodes(1, checkpoint=None), True),
        (lambda: World(1, checkpoint=None).run(), False),
        (lambda: seeing_nodes(2, suspend=True), False),
        (lambda: seeing_nodes(2, activeDeadlineSeconds=5), False),
    ],
    ids=["two workers", "one with storage", "one that can move", "one that cannot", "suspended", "ended"],
)
def test_evictions_are_held_up_only_where_another_worker_will_come(world, guarded):
    assert world().status.ledger.guarded == guarded


def test_a_sole_worker_with_no_storage_trains_on_a_cordoned_node_until_its_successor_has_joined():
    world = seeing_nodes(1, checkpoint=None)
    world.pods[0].draining, world.nodes, step = True, {"": 1}, world.step
    world.run(300)
    assert (world.step, world.created, ready(world)) == (step + 300, [0, 1], [0])
    assert "job-0 is being emptied" in world.status.condition("DrainWaits").message

    world.nodes = {"": 2}
    assert (world.run().resizes(), ready(world), sorted(world.pods)) == ([(1, 1, "Moved")], [1], [1])
    assert world.status.condition("DrainWaits").status == "False" and world.step > step + 300


def test_a_successor_that_tolerates_the_cordon_starts_no_endless_move():
    world = seeing_nodes(1, checkpoint=None)
    world.pods[0].draining, world.new_pods = True, {"draining": True}
    assert (world.run(100).created, world.resizes()) == ([0, 1], [])
    world.pods[0].draining = False
    assert sorted(world.run().pods) == [0]
