"""The `efficient` policy, in a pool with several types of GPU.

Jobs bid for better mixes of types, starting once from their floors and once from what they hold. The first outcome
is taken only if its winners gain clearly more than its losers lose, so grants cannot go round in a circle.
"""

import heapq
from collections.abc import Iterable, Mapping, Sequence

from virtualflow_operator.scheduling.admission import INCUMBENCY, LEAST_GAIN, admit
from virtualflow_operator.scheduling.bidder import Bidder, Mix, covers
from virtualflow_operator.scheduling.claim import Claim, Plan, Supply

Mixes = dict[Bidder, Mix]
Bid = tuple[bool, float, float, str, Mix, Bidder]
"""A bid holds whether the job has yet to train, its negated worth, tie-breakers and the mix. The least one wins."""


class _FreeUnits:
    """The units of each type that are left."""

    def __init__(self, supply: Supply, taken: Mapping[Bidder, Mix]) -> None:
        self.units = list(supply.types.values())
        self.mixes: Mixes = {}
        for bidder, mix in taken.items():
            self.give(bidder, mix)

    def give(self, bidder: Bidder, mix: Mix) -> None:
        for index, (old, new) in enumerate(zip(self.mixes.get(bidder, bidder.nothing), mix, strict=True)):
            self.units[index] -= (new - old) * bidder.claim.units
        self.mixes[bidder] = mix

    def most_for(self, bidder: Bidder) -> Mix:
        own = self.mixes.get(bidder, bidder.nothing)
        return tuple(count + max(0, left) // bidder.claim.units for count, left in zip(own, self.units, strict=True))


def allocate(running: Sequence[Claim], queue: Iterable[Claim], supply: Supply, now: float) -> Plan:
    bidders = {claim.name: Bidder(claim, supply) for claim in running}
    floors = _FreeUnits(supply, {bidder: bidder.kept for bidder in bidders.values() if bidder.claim.kept})
    holdings = _FreeUnits(supply, {bidder: bidder.held for bidder in bidders.values()})
    held_floors = _FreeUnits(
        supply, {bidder: _floor(bidder, bidder.held) or bidder.kept for bidder in bidders.values()}
    )

    def place(claim: Claim) -> bool:
        """Puts a floor where it disturbs least: on the job's own GPUs, on idle ones, or on others' spare ones."""
        bidder = bidders[claim.name] = bidders.get(claim.name) or Bidder(claim, supply)
        left = floors.most_for(bidder)
        for most in (bidder.held, holdings.most_for(bidder), held_floors.most_for(bidder), left):
            if mix := _floor(bidder, tuple(map(min, most, left))):
                floors.give(bidder, mix)
                if not bidder.allows(bidder.held):
                    holdings.give(bidder, mix)
                    held_floors.give(bidder, mix)
                return True
        return False

    for claim in running:
        if claim.kept == claim.floor > sum(bidders[claim.name].kept):
            place(claim)  # Its grant is from before the pool had types, and none of its workers has joined.
    plan, _, _ = admit(running, queue, supply, now, place)
    steady = _FreeUnits(supply, {b: b.trimmed(b.held) if b.allows(b.held) else mix for b, mix in floors.mixes.items()})
    can_stay = min(steady.units) >= 0
    chosen = _auction(floors, supply)
    if can_stay:
        changes = [b.worth(chosen[b]) - b.worth(mix) for b, mix in _auction(steady, supply).items() if any(mix)]
        if sum(change if change > 0 else INCUMBENCY * change for change in changes) <= 0:
            chosen = steady.mixes
    for bidder, mix in chosen.items():
        if sum(mix) >= plan.workers[bidder.claim.name]:
            plan.workers[bidder.claim.name] = sum(mix)
            plan.types[bidder.claim.name] = {name: n for name, n in zip(supply.types, mix, strict=True) if n}
    return plan


def _floor(bidder: Bidder, most: Mix) -> Mix | None:
    """Returns the job's floor on the slowest GPUs that will do. Faster ones must be bid for."""
    return next(bidder.choices(bidder.claim.floor, most, bidder.fastest_first[::-1]), None)


def _auction(free: _FreeUnits, supply: Supply) -> Mixes:
    """Hands out the free units, and starts again after any change, since a job that moves leaves GPUs behind."""
    prices = [supply.speeds.get(name, 1) for name in supply.types]
    bidders = [bidder for bidder, mix in free.mixes.items() if bidder.allows(mix)]
    while bids := [bid for bidder in bidders if (bid := _bid(bidder, free, prices))]:
        heapq.heapify(bids)
        while bids:
            *_, mix, bidder = heapq.heappop(bids)
            if covers(free.most_for(bidder), mix):
                free.give(bidder, mix)
            if bid := _bid(bidder, free, prices):
                heapq.heappush(bids, bid)
    return free.mixes


def _bid(bidder: Bidder, free: _FreeUnits, prices: list[float]) -> Bid | None:
    """Bids for the mix that gains most for what it takes from the pool, where a GPU counts by its usual speed."""
    if max(free.units) < bidder.claim.units:
        return None
    have, claim = free.mixes[bidder], bidder.claim
    worth, best, best_mix = bidder.worth(have), 0.0, None
    for mix in bidder.options(have, free.most_for(bidder)):
        gain = bidder.worth(mix) - worth
        if gain >= worth * (LEAST_GAIN / 2 if covers(bidder.held, mix) else LEAST_GAIN):
            price = sum(each * (new - old) for each, new, old in zip(prices, mix, have, strict=True))
            if (value := gain / max(price, min(prices) / 100) / claim.units) > best:
                best, best_mix = value, mix
    return (not claim.scaling.measured, -best, claim.arrival, claim.name, best_mix, bidder) if best_mix else None
