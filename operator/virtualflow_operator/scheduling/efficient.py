"""Puts each unit where it shortens completion most: floors in the order of jobs' due times, and the rest by bids."""

import heapq
from collections.abc import Iterable, Sequence

from virtualflow_operator.scheduling import gpu_types
from virtualflow_operator.scheduling.admission import INCUMBENCY, LEAST_GAIN, PRIORITY_POWER, admit, due, steps_to_go
from virtualflow_operator.scheduling.claim import Claim, Plan, Policy, Supply

Bid = tuple[bool, float, float, str, int, Claim]
"""A bid holds whether the job has yet to train, its negated worth, tie-breakers and the size. The least one wins."""


def allocate(running: Sequence[Claim], queue: Iterable[Claim], supply: Supply, now: float) -> Plan:
    if supply.types:
        return gpu_types.allocate(running, queue, supply, now)
    plan, admitted, free = admit(running, queue, supply, now)
    _auction(plan, admitted, free, supply)
    return plan


def _auction(plan: Plan, admitted: list[Claim], free: int, supply: Supply) -> None:
    """Hands out what the floors leave, one step up at a time."""
    if free <= 0:
        return
    workers = plan.workers
    steps = {claim.name: steps_to_go(claim) for claim in admitted if claim.floor < claim.demand}
    bids = [bid for c in admitted if c.name in steps and (bid := _bid(c, c.floor, steps[c.name], free, supply))]
    heapq.heapify(bids)
    while bids and free > 0:
        _, _, _, name, size, claim = heapq.heappop(bids)
        if (need := (size - workers[name]) * claim.units) <= free:
            workers[name], free = size, free - need
        if workers[name] < claim.demand and (bid := _bid(claim, workers[name], steps[name], free, supply)):
            heapq.heappush(bids, bid)


def _bid(claim: Claim, have: int, steps_left: float, free: int, supply: Supply) -> Bid | None:
    """Bids for the larger size that fits and, for each unit, adds most to the part of the job done each second."""
    scaling, granted = claim.scaling, claim.granted
    seconds_left = steps_left * scaling.step_seconds(have)
    best, best_size = 0.0, 0
    for size, gain in scaling.gains(have, claim.demand):
        if (need := (size - have) * claim.units) > free:
            break
        if gain < (LEAST_GAIN / 2 if size <= granted else LEAST_GAIN):
            continue
        worth = gain / (1 - gain) / seconds_left / need
        if size <= granted:
            worth *= INCUMBENCY
        elif granted and scaling.measured:
            # The saving shrinks by the time that new workers take to start, and by the pause for them.
            worth *= 1 - (supply.grow_seconds + claim.pause_seconds / gain) / seconds_left
        if worth > best:
            best, best_size = worth, size
    if not best_size:
        return None
    return not scaling.measured, -best * claim.priority**PRIORITY_POWER, claim.arrival, claim.name, best_size, claim


POLICY = Policy(rank=due, least=lambda claim: claim.floor, allocate=allocate)
