import pytest

from tests.operator.reconcile.world import KILLED, World
from virtualflow_api.messages import Progress, Remap, StepTiming


def with_standby(replicas=3):
    world = World(replicas).run()
    world.pods[0].slow = True
    return world.run()


def test_a_slow_chief_stands_by_is_not_replaced_and_returns():
    world = with_standby()
    status = world.status
    assert (status.phase, status.replicas, status.membership.chief, len(world.created)) == ("Running", 2, 1, 3)
    assert [(worker.name, worker.state) for worker in status.other_workers] == [("job-0", "Standby")]
    assert status.condition("WorkersReady").message == "2 of 3 worker(s) in the group, and 1 on standby."
    assert status.condition("Slow").reason == "Standby", "although the new group has yet to tell its timing"
    world.pods[0].slow = False
    assert world.run().resizes() == [(3, 2, "Standby"), (2, 3, "Recovered")]
    assert world.status.condition("Slow").status == "False"


def test_a_standby_is_the_first_to_go():
    world = with_standby()
    world.job.spec.replicas = 2
    assert sorted(world.run().pods) == [1, 2] and len(world.resizes()) == 1


def test_a_standby_takes_over_when_nobody_else_is_left():
    world = with_standby(2)
    world.pods[1].exit = KILLED
    assert world.run(3).status.membership.member_ids == [0]


def test_a_leaver_stays_if_the_worker_that_was_to_stay_is_lost():
    world = World(2).run()
    world.job.spec.replicas, world.pods[0].exit = 1, KILLED
    assert world.run().status.membership.member_ids == [1] and world.created == [0, 1]


def paced(world, *laps):
    for pod, (compute, exchange, step) in zip(world.pods.values(), laps, strict=True):
        times = {"compute_seconds": compute, "exchange_seconds": exchange, "step_seconds": step}
        pod.report.step_timing = StepTiming(number=world.status.membership.number, virtual_nodes=4, **times)
        pod.report.progress = Progress(step=100, total_steps=400)
    return world.run(2, train=False).status


@pytest.mark.parametrize(
    ("laps", "reason", "words"),
    [
        ([(0.2, 0.7, 1), (0.8, 0.1, 1)], "UnevenWorkers", "much slower than others"),
        ([(0.2, 0.7, 1), (0.2, 0.7, 1)], "Exchange", "Exchanging gradients"),
        ([(0.2, 0.1, 1), (0.2, 0.1, 1)], "Overhead", "Callbacks"),
    ],
)
def test_the_status_says_why_a_job_is_slow(laps, reason, words):
    world = World(2).run()
    status = paced(world, *laps)
    assert status.condition("Slow").reason == reason and words in status.condition("Slow").message
    assert (status.workers[0].speed, status.seconds_left) == (20, 300)
    assert paced(world, *[(c * 1.02, e * 0.98, s) for c, e, s in laps]).conditions == status.conditions
    assert paced(world, (0.8, 0.1, 1), (0.8, 0.1, 1)).condition("Slow").status == "False"


@pytest.mark.parametrize(("counts", "taken"), [([3, 1], True), ([4], False), ([3, 3], False)])
def test_the_chiefs_mapping_is_shown_if_it_adds_up(counts, taken):
    world = World(2).run()
    for worker in world.status.workers:
        worker.virtual_nodes = 2
    world.pods[0].report.remap = Remap(number=world.status.membership.number, step=5, counts=counts)
    assert [worker.virtual_nodes for worker in world.run(2).status.workers] == (counts if taken else [2, 2])
