"""What the policies promise, for any jobs."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.operator.scheduling.claims import NOW, allocate, carry_out, claim, timing
from virtualflow_operator.scheduling.admission import WAIT_FACTOR
from virtualflow_operator.scheduling.policies import POLICIES
from virtualflow_operator.scheduling.scaling_model import ScalingModel

SEEDS = st.randoms(use_true_random=True)
thoroughly = settings(deadline=None, max_examples=300)


def any_claim(chance, name, **fields):
    nodes = chance.choice([1, 2, 3, 8, 13, 64])
    demand = chance.randint(1, min(nodes, 12))
    return claim(
        name,
        **{
            "demand": demand,
            "nodes": nodes,
            "floor": chance.choice([1, 1, chance.randint(1, demand)]),
            "units": chance.choice([1, 1, 2, 3]),
            "priority": chance.choice([1, 1, 5, 1000]),
            "arrival": chance.uniform(0, NOW),
            "can_checkpoint": chance.random() < 0.7,
            "step": chance.choice([None, (chance.uniform(0.001, 1), chance.random(), chance.random())]),
            "steps_done": chance.randrange(1000),
            "steps_left": chance.choice([None, 0, chance.randrange(10**5)]),
        }
        | fields,
    )


def any_pool(chance):
    """Grants are arbitrary, as after edits of the jobs, the capacity or the policy."""
    claims = [any_claim(chance, str(i), granted=chance.choice([0, chance.randint(1, 12)])) for i in range(8)]
    return claims[: chance.randint(1, 8)], chance.randint(0, 40)


@pytest.mark.parametrize("policy", POLICIES)
@thoroughly
@given(SEEDS)
def test_capacity_floors_and_demands_hold(policy, chance):
    claims, capacity = any_pool(chance)
    workers = allocate(policy, claims, capacity)
    assert sum(workers[c.name] * c.units for c in claims) <= max(capacity, sum(c.kept * c.units for c in claims))
    for c in claims:
        granted = workers[c.name]
        assert granted <= c.demand
        # Only a job whose floor was raised while it ran can be below it.
        assert granted == 0 or granted >= min(c.floor, c.granted or c.floor)
        assert c.can_checkpoint or granted >= min(c.floor, c.granted)
        assert policy != "priority" or c.granted or granted in (0, c.demand)


@thoroughly
@given(SEEDS)
def test_fair_leaves_idle_nothing_that_a_running_job_could_use(chance):
    claims, capacity = any_pool(chance)
    workers = allocate("fair", claims, capacity)
    idle = capacity - sum(workers[c.name] * c.units for c in claims)
    assert all(idle < c.units for c in claims if 0 < workers[c.name] < c.demand)


@thoroughly
@given(SEEDS)
def test_efficient_gives_no_worker_that_does_not_shorten_a_step(chance):
    claims, capacity = any_pool(chance)
    workers = allocate("efficient", claims, capacity)
    for c in claims:
        if (granted := workers[c.name]) > c.floor:
            assert c.scaling.step_seconds(granted) < min(map(c.scaling.step_seconds, (c.floor, granted - 1)))


@pytest.mark.parametrize("policy", POLICIES)
@thoroughly
@given(SEEDS)
def test_grants_come_to_rest_while_nothing_happens(policy, chance):
    claims, capacity = any_pool(chance)
    changes = [carry_out(policy, claims, capacity, NOW + 200 * iteration) for iteration in range(12)]
    assert changes[6:] == [0] * 6


@settings(deadline=None, max_examples=50)
@given(SEEDS)
def test_noise_in_the_timings_of_like_jobs_moves_no_grant(chance):
    claims = [claim(str(i), demand=8, steps_left=5000, arrival=NOW) for i in range(chance.randint(2, 6))]
    capacity, changes = chance.randint(1, 20), []
    for iteration in range(30):
        for c in claims:
            c.scaling = ScalingModel(8, [timing(1, chance.uniform(0.96, 1.04), 0, chance.uniform(0.96, 1.04))])
        changes.append(carry_out("efficient", claims, capacity, NOW + 200 * iteration))
    assert not any(changes[1:])


def finishes_despite_a_stream(policy, chance, victim, priority):
    """Short jobs arrive without end, faster than the pool can serve them. Returns when the victim ends, if it does."""
    claims, work = [victim], {victim.name: 2000}
    for now in range(NOW, NOW + 100_000, 100):
        for i in range(12 - len(claims)):
            name, fields = f"{now}-{i}", {"demand": 2, "nodes": 8, "floor": 1, "units": 1, "step": None}
            claims.append(any_claim(chance, name, arrival=now, priority=priority, **fields))
            work[name] = chance.choice([100, 200, 300])
        if now == NOW:
            carry_out(policy, claims[1:], 4, now - 1)
        carry_out(policy, claims, 4, now)
        for c in [c for c in claims if c.granted]:
            work[c.name] -= 100
            c.steps_done += 100
            c.scaling = ScalingModel(c.demand, [timing(1, 1e-6, 0, 1)])
            c.steps_left = None if c.steps_left is None else work[c.name]
            if work[c.name] <= 0:
                claims.remove(c)
        if work[victim.name] <= 0:
            return now - NOW
    return None


@settings(deadline=None, max_examples=25)
@given(SEEDS, st.integers(1, 4), st.booleans(), st.sampled_from([None, 2000]))
def test_efficient_starves_nobody(chance, floor, can_checkpoint, steps_left):
    victim = claim("victim", arrival=NOW, floor=floor, can_checkpoint=can_checkpoint, steps_left=steps_left)
    seconds = finishes_despite_a_stream("efficient", chance, victim, priority=1000)
    work = 2000 * floor * (1 if steps_left else 2)  # A guess at the work may be up to twice the truth.
    assert seconds is not None and seconds <= WAIT_FACTOR * work + 3000


@pytest.mark.parametrize("policy", ["fair", "priority"])
@settings(deadline=None, max_examples=25)
@given(SEEDS, st.integers(1, 4))
def test_the_other_policies_starve_nobody_among_equals(policy, chance, floor):
    assert finishes_despite_a_stream(policy, chance, claim("victim", arrival=NOW - 1, floor=floor), priority=1)


def test_the_stream_does_starve_a_job_under_a_policy_that_allows_it():
    assert finishes_despite_a_stream("priority", random.Random(0), claim("victim", arrival=NOW), priority=2) is None
