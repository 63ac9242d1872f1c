"""Elastic weighted fair sharing, after Or, Zhang and Freedman (MLSys 2022), with any number of workers."""

import heapq
from collections.abc import Iterable, Sequence

from virtualflow_operator.scheduling.claim import Claim, Plan, Policy, Supply, seniority


def allocate(running: Sequence[Claim], queue: Iterable[Claim], supply: Supply, now: float) -> Plan:
    admitted = _survivors(running, supply.capacity)
    workers = _shares(admitted, supply.capacity)
    for claim in queue:
        joined = _make_room(admitted, claim, supply.capacity)
        if joined is None:
            break
        shares = _shares(joined, supply.capacity)
        if any(other.priority > claim.priority and shares[other.name] < workers[other.name] for other in admitted):
            break
        admitted, workers = joined, shares
    return Plan(workers)


def _survivors(running: Sequence[Claim], capacity: int) -> list[Claim]:
    """Returns the running jobs that stay, which is all of them unless the capacity has fallen below their floors."""
    if sum(claim.floor * claim.units for claim in running) <= capacity:
        return list(running)
    survivors = [claim for claim in running if claim.kept]
    free = capacity - sum(claim.kept * claim.units for claim in survivors)
    for claim in sorted(running, key=seniority):
        if not claim.kept and claim.floor * claim.units <= free:
            survivors.append(claim)
            free -= claim.floor * claim.units
    return survivors


def _make_room(admitted: list[Claim], newcomer: Claim, capacity: int) -> list[Claim] | None:
    """Adds the newcomer. If the floors do not fit, the least important jobs go, provided that they can checkpoint."""
    joined = [*admitted, newcomer]
    excess = sum(claim.floor * claim.units for claim in joined) - capacity
    if excess <= 0:
        return joined
    victims = []
    for claim in sorted((c for c in admitted if c.priority < newcomer.priority and not c.kept), key=seniority)[::-1]:
        if excess > 0:
            victims.append(claim)
            excess -= claim.floor * claim.units
    if excess > 0:
        return None
    for claim in victims[::-1]:
        if excess + claim.floor * claim.units <= 0:  # A larger one went after it, which was enough.
            excess += claim.floor * claim.units
        else:
            joined.remove(claim)
    return joined


def _shares(claims: list[Claim], capacity: int) -> dict[str, int]:
    """Gives each job its floor, and then each further worker to the job that has the fewest units for its priority."""
    if sum(claim.demand * claim.units for claim in claims) <= capacity:
        return {claim.name: claim.demand for claim in claims}
    workers = {claim.name: claim.kept or claim.floor for claim in claims}
    free = capacity - sum(workers[claim.name] * claim.units for claim in claims)

    def turn(claim: Claim, count: int) -> tuple[bool, float, float, str, Claim]:
        # The half rounds shares to the nearest worker. Ties go by age, so that the same jobs always get the same.
        return count >= claim.floor, (count + 0.5) * claim.units / claim.priority, claim.arrival, claim.name, claim

    turns = [turn(claim, count) for claim in claims if free > 0 and (count := workers[claim.name]) < claim.demand]
    heapq.heapify(turns)
    while turns and free > 0:
        claim = heapq.heappop(turns)[-1]
        if claim.units <= free:
            free -= claim.units
            workers[claim.name] = count = workers[claim.name] + 1
            if count < claim.demand:
                heapq.heappush(turns, turn(claim, count))
    return workers


POLICY = Policy(rank=seniority, least=lambda claim: claim.floor, allocate=allocate)
