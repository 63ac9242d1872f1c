"""Which jobs the `efficient` policy lets run.

A job's floor is the fewest workers that it runs with. Its due time is its arrival plus a wait that grows with its work
and shrinks with its priority. Floors are granted in the order of due times.
"""

import math
from collections.abc import Callable, Iterable, Sequence

from virtualflow_operator.scheduling.claim import Claim, Plan, Rank, Supply

WAIT_FACTOR = 10
"""A job lets later ones pass for this many times its own work, divided by its priority."""
MAX_WAIT_SECONDS = 7 * 24 * 3600
FIRST_GUESS_SECONDS = 128
"""The work that is assumed of a job that has not shown more."""
SHELTER = 12
"""A job that has just started runs for this many times the cost of a start before an equal may stop it."""
LOOKAHEAD = 16
"""How many queued jobs that do not fit are passed over in search of one that does."""
LEAST_GAIN = 0.02
"""More workers must shorten a step by this part of it. Those already granted stay down to half of that."""
INCUMBENCY = 1.25
"""How much better a use must be to take units from the job that has them, so that noise moves nothing."""
PRIORITY_POWER = 1 / 3
"""Bids weigh priority gently, or an important job that scales badly would waste what others could use."""


def admit(
    running: Sequence[Claim],
    queue: Iterable[Claim],
    supply: Supply,
    now: float,
    place: Callable[[Claim], bool] | None = None,
) -> tuple[Plan, list[Claim], int]:
    """Returns a plan of floors, the jobs that may get more, and the units left. `place` may refuse a floor."""
    plan = Plan({claim.name: claim.kept for claim in running if not claim.can_checkpoint})
    free = supply.capacity - sum(claim.kept * claim.units for claim in running if not claim.can_checkpoint)
    admitted = [claim for claim in running if claim.kept == claim.floor]
    waiting, passed = iter(queue), 0
    head = next(waiting, None)
    holders = _holders([claim for claim in running if claim.kept < claim.floor], head, plan, supply, now)
    while holders or head:
        if head and not (holders and holders[-1][0] < due(head)):
            claim, head = head, next(waiting, None) if passed < LOOKAHEAD and free > 0 else None
        else:
            claim = holders.pop()[1]
        need = (claim.floor - claim.kept) * claim.units
        # Whoever passes a job that does not fit must be able to give way to it later.
        if need <= free and (claim.can_checkpoint or not passed) and (not place or place(claim)):
            plan.workers[claim.name], free = claim.floor, free - need
            admitted.append(claim)
        elif not claim.granted:
            passed += 1
    return plan, admitted, free


def due(claim: Claim) -> Rank:
    """Ranks a job in the queue. Short and important jobs come first, but none that arrives after it is due passes
    it."""
    return claim.arrival + _allowed_wait(claim), claim.arrival, claim.name


def _allowed_wait(claim: Claim) -> float:
    return min(MAX_WAIT_SECONDS, WAIT_FACTOR * _work_left(claim) / claim.priority)


def _work_left(claim: Claim) -> float:
    """Estimates the job's remaining work at its floor, in units times seconds."""
    if not claim.scaling.measured:
        return FIRST_GUESS_SECONDS
    step = claim.scaling.step_seconds(claim.floor) * claim.floor * claim.units
    if claim.steps_left is not None:
        return claim.steps_left * step
    # A job that cannot say is taken to be half done. Guessing in powers of two keeps two of them from taking turns.
    return 2.0 ** math.ceil(math.log2(max(FIRST_GUESS_SECONDS, claim.steps_done * step)))


def _holders(
    running: list[Claim], head: Claim | None, plan: Plan, supply: Supply, now: float
) -> list[tuple[Rank, Claim]]:
    """Returns the running jobs with their rank against the queue, the strongest last."""
    if head is None and not plan.workers and sum(claim.floor * claim.units for claim in running) <= supply.capacity:
        return [((0, 0, ""), claim) for claim in running]  # All of them stay, so the order is not worth working out.
    holders = []
    for claim in running:
        sheltered_until = claim.since + SHELTER * supply.grow_seconds
        # Shelter is only from a job that came later. One that was passed over need not wait for those that passed it.
        if head and now < sheltered_until and claim.since <= head.since and claim.priority >= head.priority:
            plan.review = min(plan.review or math.inf, sheltered_until)
            time = -math.inf
        else:
            time = (
                claim.arrival + _allowed_wait(claim) / INCUMBENCY - WAIT_FACTOR * supply.grow_seconds / claim.priority
            )
        holders.append(((time, claim.arrival, claim.name), claim))
    return sorted(holders, reverse=True)


def steps_to_go(claim: Claim) -> float:
    return (_work_left(claim) or 1e-9) / (claim.scaling.step_seconds(claim.floor) * claim.floor * claim.units)
