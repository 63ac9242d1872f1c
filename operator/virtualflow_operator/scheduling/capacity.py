"""The capacity of a pool, which is a fixed number or comes from its nodes."""

import math
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class NodeUse:
    """One of a pool's nodes, in units of its resource."""

    allocatable: float
    ours: float
    others: float
    ready: bool = True
    cordoned: bool = False
    type: str = ""

    @property
    def offered(self) -> int:
        if not self.ready:
            return 0
        left = max(0, math.floor(self.allocatable - self.others + 1e-9))
        return min(left, math.ceil(self.ours)) if self.cordoned else left


@dataclass(frozen=True)
class Capacity:
    """A pool's units. A worker cannot span nodes, so they are kept as the number of nodes with each count of units."""

    now: Counter[int]
    at_best: Counter[int]
    """What there would be with every node ready, and no pods but the pool's."""
    types: dict[str, "Capacity"] = field(default_factory=dict)
    """The capacity of each type of GPU, if there are several and every node that has units names its type."""

    @classmethod
    def of_number(cls, units: int) -> "Capacity":
        return cls(Counter([units]), Counter([units]))

    @classmethod
    def of_nodes(cls, nodes: Iterable[NodeUse]) -> "Capacity":
        nodes = list(nodes)
        names = {node.type for node in nodes if node.allocatable}
        names = names if len(names) > 1 and all(names) else set()
        types = {name: cls.of_nodes(node for node in nodes if node.type == name) for name in sorted(names)}
        now, at_best = Counter(node.offered for node in nodes), Counter(math.floor(node.allocatable) for node in nodes)
        return cls(now, at_best, types)

    def of_types(self, names: Iterable[str]) -> "Capacity":
        parts = [self.types[name] for name in names]
        return Capacity(sum((p.now for p in parts), Counter()), sum((p.at_best for p in parts), Counter()))

    @property
    def units_by_type(self) -> dict[str, int]:
        return {name: part.units for name, part in self.types.items()}

    @property
    def units(self) -> int:
        return workers_in(self.now, 1)


def workers_in(blocks: Counter[int], units: int) -> int:
    return sum(size // units * count for size, count in blocks.items())


class Damper:
    """Follows a fall in capacity at once, and a rise when it has lasted, so that passing pods do not move grants."""

    def __init__(self) -> None:
        self._current: Capacity | None = None
        self._earlier: deque[tuple[float, Capacity]] = deque()  # Each has the time at which it ended.

    def steady(self, capacity: Capacity, now: float, seconds: float) -> Capacity:
        """Returns the least capacity of the last `seconds`."""
        if self._current and self._current != capacity:
            self._earlier.append((now, self._current))
        self._current = capacity
        while self._earlier and self._earlier[0][0] + seconds <= now:
            self._earlier.popleft()
        return _least(capacity, [earlier for _, earlier in self._earlier])

    @property
    def settled(self) -> bool:
        return not self._earlier


def _least(capacity: Capacity, earlier: list[Capacity]) -> Capacity:
    types = {
        name: _least(part, [other.types[name] for other in earlier if name in other.types])
        for name, part in capacity.types.items()
    }
    return Capacity(min([capacity, *earlier], key=lambda candidate: candidate.units).now, capacity.at_best, types)
