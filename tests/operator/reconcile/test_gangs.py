import random

import pytest

from tests.operator.reconcile.queued_world import READY_SECONDS, QueuedWorld
from tests.operator.reconcile.test_audits import disputing, recompute
from tests.operator.reconcile.world import KILLED
from virtualflow_api.status import Gang


def assert_settles(world, gangs):
    """For longer than Kueue waits for pods to be ready."""
    step = world.step
    assert world.run(2 * READY_SECONDS).gangs == gangs
    assert not world.kueue.complaints and world.step > step
    admitted = [id for id, pod in world.pods.items() if not pod.gated]
    assert world.status.membership.member_ids == admitted and world.kueue.used == len(admitted)


def test_with_a_floor_of_one_each_worker_waits_by_itself():
    world = QueuedWorld(3, 1, quota=1)
    assert world.gangs == {0: None, 1: None, 2: None} and world.status.replicas == 1


def test_further_workers_queue_only_once_the_gang_is_in():
    world = QueuedWorld(4, 2, quota=1)
    assert world.gangs == {0: 0, 1: 0} and not world.kueue.used
    world.kueue.quota = 3
    assert_settles(world, {0: 0, 1: 0, 2: None, 3: None})
    assert world.status.replicas == 3


@pytest.mark.parametrize(("fault", "reason"), [("crash", "WorkerLost"), ("evict", "Preempted"), ("cut", "WorkerLost")])
def test_a_lost_member_is_replaced_on_the_gangs_quota_and_its_pod_goes(fault, reason):
    world = QueuedWorld(3, 2, quota=2)
    world.kueue.quota = 0  # Whatever the job gives up goes to others.
    if fault == "evict":
        world.delete(1)
    world.pods[1].exit, world.pods[1].frozen = KILLED if fault == "crash" else None, fault == "cut"

    assert_settles(world, {0: 0, 2: None, 3: 0})
    assert world.resizes() == [(2, 1, reason), (1, 2, "Replaced")]


def test_a_scale_down_keeps_the_seats_even_if_they_hold_neither_the_chief_nor_the_oldest():
    world = QueuedWorld(4, 2, quota=4)
    for id in (0, 1):
        world.delete(id)
        world.run()
    assert (world.gangs, world.status.membership.chief) == ({2: None, 3: None, 4: 0, 5: 0}, 2)
    world.job.spec.replicas = 2
    assert_settles(world, {4: 0, 5: 0})


def test_a_seat_is_filled_even_if_single_workers_make_up_the_size():
    world = QueuedWorld(3, 2, quota=3)
    world.job.spec.replicas, world.pods[1].exit = 2, KILLED
    assert_settles(world, {0: 0, 3: 0})


def test_a_slow_member_of_the_gang_is_not_put_on_standby():
    world = QueuedWorld(2, 2, quota=2)
    world.pods[1].slow = True
    assert_settles(world, {0: 0, 1: 0})


def test_a_job_that_is_scaled_below_its_gang_moves_to_single_workers_within_its_quota():
    world = QueuedWorld(3, 3, quota=3)
    world.job.spec.replicas = 2
    assert_settles(world, {3: None, 4: None})
    assert "PodGroupShort" in world.reasons() and world.status.condition("PodGroupShort").status == "False"
    assert [size for _, size, _ in world.resizes()] == [2, 1, 2]


def test_a_gang_with_a_pod_that_succeeded_is_left_so_that_the_pod_can_go():
    world = QueuedWorld(2, 2, quota=2)
    world.delete(1, sigterm=False)
    assert_settles(world, {2: None, 3: None})
    assert "job-1 exited with code 0" in next(e.message for e in world.events if e.reason == "PodGroupShort")


@pytest.mark.parametrize("cause", ["edited template", "earlier release"])
def test_a_gang_whose_replacement_would_have_another_role_stays_until_it_loses_a_pod(cause):
    world = QueuedWorld(2, 2, quota=3)
    if cause == "edited template":
        world.job.spec.template["spec"]["containers"][0]["resources"] = {"limits": {"memory": "9Gi"}}
    else:
        world.status.ledger.gang = Gang.model_validate({"first": 0, "seats": [0, 1]})
    assert_settles(world, {0: 0, 1: 0})
    world.pods[1].exit = KILLED
    assert_settles(world, {2: None, 3: None})


def test_each_seat_keeps_its_worker_group():
    world = QueuedWorld(2, 2, quota=2, workerGroups=[{"name": "big", "maxReplicas": 1}, {"name": "small"}])
    world.delete(0)
    assert_settles(world, {1: 0, 2: 0})
    assert world.pods[2].group == "big"


def test_after_an_audit_a_new_gang_keeps_off_the_wrong_node_and_so_do_its_replacements():
    world = disputing(world=QueuedWorld(3, 3, quota=3, audit={"everySteps": 10}))
    recompute(recompute(recompute(world, 0, ["bad"] * 4), 1), 2).run()
    assert world.gangs == {3: 3, 4: 3, 5: 3}
    world.delete(4)
    assert_settles(world, {3: 3, 5: 3, 6: 3})
    assert "node-0" in str(world.objects[6]["spec"]["affinity"])


def test_a_waiting_gang_that_loses_a_pod_or_is_too_large_is_made_anew():
    world = QueuedWorld(3, 3, quota=0)
    world.delete(1)
    assert world.run().gangs == {3: 3, 4: 3, 5: 3}
    world.job.spec.replicas, world.kueue.quota = 2, 2
    assert_settles(world, {6: 6, 7: 6})


def test_a_preempted_gang_checkpoints_and_queues_again_as_a_gang():
    world = QueuedWorld(3, 2, quota=2)
    world.kueue.quota = 0
    next(workload for workload in world.kueue.workloads.values() if workload.admitted).evicted = True
    first = min(world.run().pods)
    assert world.gangs == {first: first, first + 1: first} and world.saved_step == world.step > 0
    assert (world.status.failures, world.kueue.used, world.kueue.complaints) == (0, 0, [])


def test_a_suspended_job_gives_its_quota_back_even_with_a_pod_on_a_lost_node():
    world = QueuedWorld(2, 2, quota=2)
    world.pods[1].frozen = world.job.spec.suspend = True
    assert (world.run(40).status.phase, world.pods, world.kueue.used) == ("Suspended", {}, 0)


@pytest.mark.parametrize("seed", range(8))
def test_no_mix_of_faults_breaks_kueues_rules_or_leaves_the_job_short(seed):
    chance, world = random.Random(seed), QueuedWorld(4, 3, quota=99, backoffLimit=1000)
    for _ in range(12):
        id = chance.choice([id for id, pod in world.pods.items() if pod.awake] or [None])
        match chance.choice(["scale", "crash", "evict", "evict", "shell", "restart"]):
            case "scale":
                world.job.spec.replicas = chance.randint(2, 5)
            case "restart":
                world.restart_operator()
            case "crash" if id is not None:
                world.pods[id].exit = KILLED
            case "evict" | "shell" as fault if id is not None:
                world.delete(id, sigterm=fault == "evict")
        world.run(chance.randint(1, 8))

    world.run(2 * READY_SECONDS)
    assert not world.kueue.complaints
    assert world.status.replicas == len(world.pods) == world.kueue.used == world.job.spec.replicas
