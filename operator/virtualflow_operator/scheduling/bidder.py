"""What each mix of GPU types is worth to one job."""

import statistics
from collections.abc import Iterator, Mapping
from functools import cached_property

from virtualflow_operator.scheduling.admission import PRIORITY_POWER, steps_to_go
from virtualflow_operator.scheduling.claim import Claim, Supply
from virtualflow_operator.scheduling.scaling_model import nodes_within, uneven_seconds

Mix = tuple[int, ...]
"""The number of workers on each of the supply's types of GPU, in the supply's order."""


def covers(larger: Mix, smaller: Mix) -> bool:
    return all(map(int.__ge__, larger, smaller))


class Bidder:
    """One job in the auction of `gpu_types`: the mixes that it may have, and the worth of each."""

    def __init__(self, claim: Claim, supply: Supply) -> None:
        assert claim.types
        self.claim = claim
        self._supply = supply
        self.nothing: Mix = (0,) * len(supply.types)
        self.limits = self._mix(claim.types.limits)
        self.held = self._mix(claim.types.granted) if claim.granted else self.nothing
        self._node_seconds = _foreseen(claim, claim.types.node_seconds, supply)
        self.fastest_first = sorted(range(len(self.nothing)), key=self._node_seconds.__getitem__)
        # With no checkpoint, the state lives only in its members. They could not make way for a successor.
        self.kept = self.nothing
        for source in (self._mix(claim.types.training), self.held):
            self.kept = self.topped_up(self.kept, claim.kept, source, self.fastest_first)
        self._worths: dict[Mix, float] = {}

    def allows(self, mix: Mix) -> bool:
        """Returns whether the job may have this mix. What it keeps is allowed, even if its limits have changed."""
        if mix == self.kept:
            return sum(mix) >= self.claim.floor
        mixed = sum(map(bool, mix)) > 1 and not self._supply.mixing
        within = covers(tuple(map(max, self.limits, self.kept)), mix) and covers(mix, self.kept)
        return within and not mixed and self.claim.floor <= sum(mix) <= self.claim.demand

    @staticmethod
    def topped_up(mix: Mix, size: int, most: Mix, order: list[int]) -> Mix:
        counts, missing = list(mix), size - sum(mix)
        for index in order:
            more = max(0, min(missing, most[index] - counts[index]))
            counts[index], missing = counts[index] + more, missing - more
        return tuple(counts)

    def choices(self, size: int, most: Mix, order: list[int]) -> Iterator[Mix]:
        """Yields mixes of up to `size` workers from the types in `order`: from all in turn, and from each alone."""
        most = tuple(map(min, most, self.limits))
        for types in ([order] if self._supply.mixing else []) + [[index] for index in order]:
            if self.allows(mix := self.topped_up(self.kept, size, most, types)):
                yield mix

    def options(self, mix: Mix, most: Mix) -> list[Mix]:
        """Returns the mixes that the job might have in place of `mix`. Larger sizes are tried in steps that double."""
        size, demand = sum(mix), self.claim.demand
        sizes = {min(demand, size + (1 << power >> 1)) for power in range((demand - size).bit_length() + 2)}
        found = {choice for n in sizes for choice in self.choices(n, most, self.fastest_first)}
        if sum(own := tuple(map(min, most, self.held))):
            found.update(
                choice for n in {*sizes, min(demand, sum(own))} for choice in self.choices(n, own, self.fastest_first)
            )
        return sorted({self.trimmed(choice) for choice in found})

    def trimmed(self, mix: Mix) -> Mix:
        """Returns the mix without the workers that do not shorten a step."""
        time = uneven_seconds(self.claim.scaling.virtual_nodes, mix, self._node_seconds)
        shares = [nodes_within(time, seconds) for seconds in self._node_seconds]
        counts, spare = list(mix), sum(map(int.__mul__, mix, shares)) - self.claim.scaling.virtual_nodes
        for index in reversed(self.fastest_first):
            most = min(counts[index] - self.kept[index], sum(counts) - self.claim.floor)
            fewer = min(most, spare // shares[index]) if shares[index] else most
            counts[index], spare = counts[index] - fewer, spare - fewer * shares[index]
        return tuple(counts)

    def worth(self, mix: Mix) -> float:
        """Returns the part of the job done each second, after the cost of changing to this mix, weighted by
        priority."""
        if mix not in self._worths:
            seconds = self._steps_left * (step := self.step_seconds(mix))
            if self.claim.granted and not covers(self.held, mix):
                staying = tuple(map(min, mix, self.held))
                speed_meanwhile = min(1, step / self.step_seconds(staying)) if any(staying) else 0
                seconds += self._supply.grow_seconds * (1 - speed_meanwhile) + self.claim.pause_seconds
            self._worths[mix] = self.claim.priority**PRIORITY_POWER / seconds
        return self._worths[mix]

    def step_seconds(self, mix: Mix) -> float:
        scaling, size = self.claim.scaling, sum(mix)
        return uneven_seconds(scaling.virtual_nodes, mix, self._node_seconds) + scaling.timing(size).step_seconds(
            0, size
        )

    @cached_property
    def _steps_left(self) -> float:
        return steps_to_go(self.claim)

    def _mix(self, counts: Mapping[str, int]) -> Mix:
        return tuple(counts.get(name, 0) for name in self._supply.types)


def _foreseen(claim: Claim, measured: Mapping[str, float], supply: Supply) -> tuple[float, ...]:
    """Returns a node's time on each type. On a type that it has not had, the job is assumed to scale as most do."""
    at_unit_speed = [seconds * supply.speeds.get(name, 1) for name, seconds in measured.items()]
    usual = statistics.fmean(at_unit_speed or [claim.scaling.timing(1).node_seconds])
    return tuple(max(1e-12, measured.get(name) or usual / supply.speeds.get(name, 1)) for name in supply.types)
