from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.operator.reconcile.world import KILLED, World
from virtualflow_api.status import Phase

ORDINARY = ["advance", "deliver", "poll", "see_exit", "train", "reconcile", "round"] * 3
FAULTS = ["scale", "suspend", "kill", "freeze", "sigterm", "evict", "delete", "break", "edit", "crash", "restart"]
UNEVEN = ["slow", "slow", "nodes"]
GROUPS = [{"name": "spot", "maxReplicas": 5}, {"name": "steady", "minReplicas": 1}]


def happen(world, event, number):
    spec, id = world.job.spec, sorted(world.pods)[number % len(world.pods)] if world.pods else None
    pod = world.pods.get(id)
    match event:
        case "train":
            world.train()
        case "reconcile" | "crash":
            world.reconcile(act=event == "reconcile")
        case "round":
            world.run(1)
        case "restart":
            world.restart_operator()
        case "scale":
            spec.replicas = number + 1
        case "suspend":
            spec.suspend = not spec.suspend
        case "edit":
            spec.template["spec"]["containers"][0]["image"] = str(number)
        case "nodes":
            world.nodes["spot"] = number % 4
            world.now += timedelta(minutes=number % 2)
        case _ if pod is None:
            pass
        case "slow":
            pod.slow = not pod.slow
        case "kill" if pod.running:
            pod.exit = pod.exit or KILLED
        case "freeze":
            pod.frozen = bool(pod.contact.report and pod.report.formed)
        case "sigterm" | "evict":
            pod.report.leaving, pod.disrupted = True, pod.disrupted or event == "evict"
        case "delete":
            del world.pods[id]
        case "break":
            pod.report.broken = pod.report.seen if pod.report.formed else 0
        case "advance" | "deliver" | "poll" | "see_exit":
            getattr(world, event)(id)


def check_step(world, before):
    old, new = before.membership, world.status.membership
    assert len(set(world.created)) == len(world.created)
    assert new.number > old.number or (new.number, new.members) == (old.number, old.members)
    assert new.member_ids == sorted(set(new.member_ids)) and not {*new.member_ids} & {*new.leaver_ids}
    assert not {*new.member_ids} & {*new.standby_ids}
    assert new.chief in new.member_ids or not new.members
    assert not {*new.member_ids} & {*world.status.ledger.retired}
    if new.number > old.number:
        assert len(new.members) <= world.job.spec.replicas
        # Otherwise some members could wait in the old group and some in the new.
        assert new.interrupts >= old.number or old.number in world.formed or not old.members
        for id in {*new.member_ids} - {*old.member_ids, *old.leaver_ids, *old.standby_ids}:
            formed = world.pods[id].report.formed
            assert not formed or formed.number == new.number, "a dropped worker came back"


def histories(kinds):
    """From a seed, because Hypothesis's own lists are mostly short and repetitive."""
    return st.randoms(use_true_random=True).map(lambda r: [(r.choice(kinds), r.randrange(8)) for _ in range(120)])


@pytest.mark.slow
@settings(deadline=None, max_examples=50)
@given(st.integers(1, 4), st.sampled_from([None, GROUPS]), histories(ORDINARY + FAULTS + UNEVEN))
def test_any_order_of_events_ends_with_the_workers_asked_for(replicas, groups, events):
    world = World(replicas, backoffLimit=1000, workerGroups=groups).run(6)
    for event, number in events:
        before = world.status
        happen(world, event, number)
        check_step(world, before)
    assert world.status.failures <= sum(event in ("kill", "break") for event, _ in events)

    world.job.spec.suspend, world.nodes["spot"] = False, 99
    for pod in world.pods.values():
        pod.slow = False
    for _ in range(3):
        world.now += timedelta(minutes=10)
        world.run(25)
    assert world.status.phase == Phase.RUNNING
    assert world.status.membership.member_ids == sorted(world.pods)
    assert world.status.replicas == len(world.pods) == world.job.spec.replicas
    assert sum(pod.group == "spot" for pod in world.pods.values()) == (min(5, len(world.pods) - 1) if groups else 0)

    idle = world.run(2, train=False).decide()
    assert (idle.status, idle.create, idle.remove, idle.events) == (world.status, {}, [], [])


@pytest.mark.slow
@settings(deadline=None, max_examples=50)
@given(histories([*ORDINARY, "scale", "suspend", "sigterm", "crash", "restart", "slow"]))
def test_without_a_crash_no_step_is_ever_lost(events):
    world = World(2).run(10)
    for event, number in [*events, *[("round", 0)] * 20]:
        step = world.step
        happen(world, event, number)
        assert world.step >= step

    assert world.status.failures == 0
