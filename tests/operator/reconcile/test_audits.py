from datetime import timedelta

import pytest

from tests.operator.reconcile.world import KILLED, World
from virtualflow_api import audit
from virtualflow_api.audit import AuditResult, DeviceSamples, Dispute
from virtualflow_api.status import Phase
from virtualflow_operator.kube.metrics.series import StateCollector
from virtualflow_operator.kube.pods.worker import build_pod
from virtualflow_operator.reconcile.view import Obstacle

JOINED, PASSED = [0, 0, 5], [0, 0, 90]


def disputing(replicas=3, about="node", majority=None, fully_checked=False, world=None, step=100, trusting=True):
    """The first member has got `wrong`, and the second `right`."""
    world = world or World(replicas, audit={"everySteps": 10, "trustPassedAudits": trusting}).run()
    members = world.status.membership.member_ids
    suspects = [
        AuditResult(worker=id, checksum=checksum, gpu=f"GPU-{id}", since=JOINED, fully_checked=fully_checked)
        for id, checksum in zip(members, ["wrong", "right"], strict=False)
    ]
    third = members[2] if len(members) > 2 else None
    dispute = Dispute(
        step=step,
        about=about,
        virtual_node=1,
        suspects=suspects,
        third=third,
        majority=majority,
        kind="k",
        passed=PASSED,
    )
    for id in members:
        world.pods[id].node, world.pods[id].report.since, world.pods[id].report.dispute = f"node-{id}", JOINED, dispute
    return world.run(2, train=False)


def recompute(world, id, samples=("fine",) * 4, virtual_node="right", state="fine", kind="k", devices=None):
    devices = devices or [DeviceSamples(gpu=f"GPU-{id}", checksums=list(samples))]
    said = audit.Recomputation(kind=kind, sample_data="d", devices=devices, virtual_node=virtual_node, state=state)
    world.pods[id].report.recomputation = said
    return world


def back_to(world):
    return world.status.ledger.audit.rollbacks[-1].position


def test_a_worker_that_is_always_wrong_is_named_and_a_trusting_job_goes_back_to_its_last_passed_audit():
    world = disputing()
    assert world.status.dispute.tie_break.members == [0, 1, 2] and world.created == [0, 1, 2]
    recompute(recompute(recompute(world, 0, ["bad"] * 4), 1), 2).run()

    [wrong] = world.status.wrong_workers
    assert (wrong.name, wrong.node, wrong.gpu, wrong.step) == ("job-0", "node-0", "GPU-0", 100)
    [event] = [event for event in world.events if event.reason == "WrongWorker"]
    assert event.message.startswith("job-0 (node node-0, GPU-0) computed wrongly at step 100.")
    assert world.status.condition("WrongWorker").message == event.message
    assert (back_to(world), world.status.ledger.audit.rollbacks[-1].first_worker) == (PASSED, 3)
    assert world.status.membership.member_ids == [3, 4, 5] and world.resizes() == [(3, 3, "RolledBack")]
    assert world.status.failures == 0 and not world.status.condition("StartedOver")

    world.status.phase = Phase.SUCCEEDED
    samples = [sample for family in StateCollector(lambda: [world.job], list).collect() for sample in family.samples]
    [metric] = [sample for sample in samples if "wrong" in sample.name]
    assert metric.value == 100
    assert metric.labels == {
        "namespace": "default",
        "name": "job",
        "worker": "job-0",
        "worker_node": "node-0",
        "gpu": "GPU-0",
    }


def test_later_pods_keep_off_the_node_under_each_of_the_templates_own_terms():
    world = recompute(recompute(recompute(disputing(), 0, ["bad"] * 4), 1), 2).run(2)
    zones = [{"matchExpressions": [{"key": "zone", "operator": "In", "values": [zone]}]} for zone in "ab"]
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    world.job.spec.template["spec"]["affinity"] = {"nodeAffinity": {required: {"nodeSelectorTerms": zones}}}
    world.job.metadata.creation_timestamp = world.now
    pod = build_pod(world.job, 3, "secret")["spec"]

    off = {"matchFields": [{"key": "metadata.name", "operator": "NotIn", "values": ["node-0"]}]}
    assert pod["affinity"]["nodeAffinity"][required]["nodeSelectorTerms"] == [zone | off for zone in zones]
    assert '"rollbacks":[{"position":[0,0,90],"firstWorker":3}]' in pod["containers"][0]["env"][0]["value"]


@pytest.mark.parametrize("samples", [["fine"] * 4, ["bad", "bad", "fine", "bad"]])
def test_after_a_fault_that_comes_and_goes_the_job_goes_back_to_before_the_worker_joined(samples):
    world = recompute(recompute(recompute(disputing(), 0, samples), 1), 2).run()
    assert (world.status.wrong_workers[0].name, back_to(world)) == ("job-0", JOINED)


def test_by_default_no_passed_audit_is_trusted_even_if_the_worker_is_now_wrong_every_time():
    assert back_to(recompute(recompute(recompute(disputing(trusting=False), 0, ["bad"] * 4), 1), 2).run()) == JOINED


def test_an_earlier_worker_on_the_same_node_counts_as_the_same_hardware():
    world = World(3, audit={}).run()
    world.status.ledger.audit.first_positions["node-0"] = [0, 0, 1]
    assert back_to(recompute(recompute(recompute(disputing(world=world), 0), 1), 2).run()) == [0, 0, 1]


def test_where_every_node_was_checked_a_single_flip_costs_only_the_steps_since_the_last_checkpoint():
    assert (
        back_to(recompute(recompute(recompute(disputing(fully_checked=True, trusting=False), 0), 1), 2).run()) == PASSED
    )


def test_the_one_gpu_of_several_that_is_always_wrong_is_named():
    devices = [DeviceSamples(gpu="GPU-a", checksums=["fine"]), DeviceSamples(gpu="GPU-b", checksums=["bad"])]
    world = recompute(recompute(recompute(disputing(about="state", majority="right"), 0, devices=devices), 1), 2).run()
    assert (world.status.wrong_workers[0].gpu, back_to(world)) == ("GPU-b", PASSED)


def test_two_workers_get_a_third_which_may_side_with_either():
    world = disputing(2).run(3, train=False)
    assert world.created == [0, 1, 2] and world.status.membership.member_ids == [0, 1]
    assert "A third is started" in world.status.condition("AuditMismatch").message
    recompute(recompute(recompute(world, 0), 1), 2, virtual_node="wrong").run()
    assert [wrong.name for wrong in world.status.wrong_workers] == ["job-1"]
    assert world.status.membership.member_ids == [3, 4]


@pytest.mark.parametrize("how", ["no node", "refused", "other numerics"])
def test_with_no_third_to_be_had_the_job_stops_and_names_no_culprit(how):
    world = World(2, audit={}).run()
    if how == "no node":
        world.nodes[""] = 2
    world.refuses = Obstacle("QuotaExceeded", "no quota") if how == "refused" else None
    disputing(world=world).run(30, train=False)
    assert not world.status.finished
    if how == "other numerics":
        recompute(world, 2, kind="other")
    failed = world.run(70, train=False).status.condition("Failed")

    assert failed.reason == "NoThirdWorker" and "job-0 (node node-0, GPU-0) and job-1 (node node-1" in failed.message
    assert {"no node": "no node", "refused": "no quota", "other numerics": "other bits"}[how] in failed.message
    assert not world.status.wrong_workers and back_to(world) == JOINED


def test_a_suspect_that_is_lost_leaves_the_membership_and_can_still_be_found_wrong():
    world = disputing(2)
    world.pods[0].exit = KILLED
    assert world.run(3, train=False).status.membership.member_ids == [1]
    recompute(recompute(world, 1), 2).run()
    assert ([wrong.name for wrong in world.status.wrong_workers], back_to(world)) == (["job-0"], JOINED)


def test_a_third_that_is_lost_late_is_replaced():
    world = disputing(2).run(3, train=False)
    world.now += timedelta(minutes=5)
    world.pods[2].exit = KILLED
    recompute(recompute(recompute(world.run(4, train=False), 0), 1), 3).run()
    assert [wrong.name for wrong in world.status.wrong_workers] == ["job-0"]


@pytest.mark.parametrize("how", ["states of two", "all lost"])
def test_a_dispute_that_cannot_be_decided_blames_nobody_and_goes_back_before_both(how):
    world = disputing(2, about="state").run(3, train=False)
    if how == "all lost":
        world.pods[0].exit = world.pods[1].exit = KILLED
    else:
        recompute(recompute(recompute(world, 0), 1), 2)
    status = world.run().status
    assert (status.condition("AuditMismatch").reason, status.wrong_workers) == ("Undecided", None)
    assert back_to(world) == JOINED and status.phase == Phase.RUNNING


def test_three_different_results_stop_the_job():
    world = recompute(recompute(recompute(disputing(), 0), 1), 2, virtual_node="yet another").run()
    assert world.status.condition("Failed").reason == "ResultsNotRepeatable" and not world.status.wrong_workers


def test_a_mismatch_that_new_workers_meet_again_and_again_stops_the_job():
    world = World(3, audit={"everySteps": 10}).run()
    for _ in range(4):
        assert not world.status.finished
        members = world.status.membership.member_ids
        disputing(world=world)
        for id in members:
            recompute(world, id)
        world.run()
    assert "4 times in a row" in world.status.condition("Failed").message
