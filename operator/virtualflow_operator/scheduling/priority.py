"""The baseline policy: jobs start by priority and then by age, each with its whole demand, and none passes another."""

from collections.abc import Iterable, Sequence

from virtualflow_operator.scheduling.claim import Claim, Plan, Policy, Supply, seniority


def allocate(running: Sequence[Claim], queue: Iterable[Claim], supply: Supply, now: float) -> Plan:
    workers = {claim.name: min(claim.granted, claim.demand) for claim in running}
    free = supply.capacity - sum(workers[claim.name] * claim.units for claim in running)
    if free < 0:
        for claim in sorted(running, key=seniority, reverse=True):
            if free < 0:
                free += (workers[claim.name] - claim.kept) * claim.units
                workers[claim.name] = claim.kept
        return Plan(workers)

    # A job whose demand was raised, or that lost workers with the capacity, is made whole before others start.
    for claim in sorted((claim for claim in running if claim.granted < claim.demand), key=seniority):
        if (missing := (claim.demand - claim.granted) * claim.units) <= free:
            workers[claim.name], free = claim.demand, free - missing
    for claim in queue:
        if claim.demand * claim.units > free:
            break
        workers[claim.name], free = claim.demand, free - claim.demand * claim.units
    return Plan(workers)


POLICY = Policy(rank=seniority, least=lambda claim: claim.demand, allocate=allocate)
