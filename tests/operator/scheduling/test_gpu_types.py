from collections import Counter

import pytest
from hypothesis import given, settings

from tests.operator.scheduling.claims import NOW, claim
from tests.operator.scheduling.test_promises import SEEDS, any_claim
from virtualflow_operator.scheduling.claim import Supply, TypeClaim
from virtualflow_operator.scheduling.efficient import POLICY
from virtualflow_operator.scheduling.scaling_model import uneven_seconds

SPEEDS = {"v100": 1, "p100": 0.5, "k80": 0.1}


def typed(name, limits=SPEEDS, held=None, measured=None, **fields):
    fields = {"step": (1, 0, 0), "steps_left": 10**4, "nodes": 24, "granted": sum((held or {}).values())} | fields
    return claim(name, types=TypeClaim(dict.fromkeys(limits, 99), held or {}, held or {}, measured or {}), **fields)


def carry_out(claims, mixing=True, now=NOW, **types):
    queue = sorted((c for c in claims if not c.granted), key=POLICY.rank)
    supply = Supply(sum(types.values()), 10, types, SPEEDS, mixing)
    plan = POLICY.allocate([c for c in claims if c.granted], queue, supply, now)
    for c in claims:
        c.since = c.since if bool(c.granted) == (c.name in plan.workers) else now
        c.granted = plan.workers.get(c.name, 0)
        c.types.granted = c.types.training = plan.types.get(c.name, {})
    return {c.name: c.types.granted for c in claims}


def test_a_step_on_uneven_workers_takes_as_long_as_the_best_mapping():
    assert uneven_seconds(18, (1, 2), (4.0, 10.0)) == 40
    assert uneven_seconds(8, (3, 0, 1), (1.0, 0.1, 99.0)) == 3


def test_a_job_adds_slower_gpus_to_fast_ones_unless_they_would_not_help():
    pool = {"v100": 2, "p100": 2, "k80": 8}
    assert carry_out([typed("a", demand=8, nodes=12)], **pool) == {"a": {"v100": 2, "p100": 2}}
    assert carry_out([typed("a", demand=8, nodes=340)], **pool) == {"a": {"v100": 2, "p100": 2, "k80": 4}}
    assert carry_out([typed("a", demand=8)], mixing=False, **pool) == {"a": {"v100": 2}}


def test_a_jobs_own_measurements_and_its_node_selector_decide():
    indifferent = typed("indifferent", demand=2, measured={"v100": 1, "k80": 1})
    granted = carry_out([indifferent, typed("keen", demand=2, measured={"v100": 1})], v100=2, k80=2)
    assert granted == {"indifferent": {"k80": 2}, "keen": {"v100": 2}}
    assert carry_out([typed("a", limits=["k80"])], v100=4, k80=2) == {"a": {"k80": 2}}


def test_a_job_moves_to_faster_gpus_unless_it_is_nearly_done_or_cannot_checkpoint():
    def moved(**fields):
        return carry_out([typed("a", demand=2, held={"k80": 2}, **fields)], v100=2, k80=2)["a"]

    assert moved() == {"v100": 2}
    assert moved(steps_left=0.01) == {"k80": 2}
    assert moved(can_checkpoint=False) == {"k80": 1, "v100": 1}


def test_jobs_that_wait_for_one_type_hold_up_nobody_who_can_use_another():
    pinned = [typed(f"pinned-{index}", limits=["v100"], demand=1, arrival=index) for index in range(6)]
    assert carry_out([*pinned, typed("free", demand=1)], v100=1, k80=2)["free"] == {"k80": 1}


@pytest.mark.slow
@settings(deadline=None, max_examples=80)
@given(SEEDS)
def test_capacities_floors_and_limits_hold_and_grants_come_to_rest(chance):
    claims, mixing = [any_claim(chance, str(index)) for index in range(chance.randint(1, 7))], chance.random() < 0.7
    for c in claims:
        limits = {name: chance.choice([2, 99]) for name in chance.sample(list(SPEEDS), chance.randint(1, 3))}
        c.types = TypeClaim(
            limits, node_seconds={name: chance.uniform(0.01, 1) for name in limits if chance.random() < 0.5}
        )
    for era in range(3):
        pool = {name: chance.randint(0, 10) for name in SPEEDS}
        before = {c.name: c.kept for c in claims}
        grants = [carry_out(claims, mixing, NOW + 200 * (12 * era + iteration), **pool) for iteration in range(12)]
        assert grants[7:] == grants[-1:] * 5
        used = sum((Counter({name: n * c.units for name, n in c.types.granted.items()}) for c in claims), Counter())
        for name, units in used.items():
            assert units <= max(pool[name], sum(c.kept * c.units for c in claims if name in c.types.granted))
        for c in claims:
            assert c.granted == sum(c.types.granted.values()) >= before[c.name]
            assert c.granted == 0 or c.floor <= c.granted <= c.demand
            assert all(n <= c.types.limits[name] for name, n in c.types.granted.items())
            assert mixing or len(c.types.granted) <= 1
