"""How long a job's step takes on any number of workers, from the sizes at which it was measured."""

import math
from collections.abc import Sequence
from functools import lru_cache

from virtualflow_api.status import Timing


class ScalingModel:
    """Predicts a job's step time. It caches its answers, because `virtualflow simulate` asks at every event."""

    def __init__(self, virtual_nodes: int, timings: Sequence[Timing] = ()) -> None:
        self.measured = bool(timings)
        self.virtual_nodes = virtual_nodes
        # Until a job has trained, all that is known is that only a shorter longest share can shorten its step.
        guess = Timing(workers=1, node_seconds=1, exchange_seconds=0, other_seconds=0)
        self._timings = sorted(timings, key=lambda timing: timing.workers) or [guess]
        self._steps: dict[int, float] = {}
        self._gains: dict[tuple[int, int], list[tuple[int, float]]] = {}

    def step_seconds(self, workers: int) -> float:
        if workers not in self._steps:
            self._steps[workers] = self.timing(workers).step_seconds(self.virtual_nodes, workers)
        return self._steps[workers]

    def timing(self, workers: int) -> Timing:
        """Returns the timing measured at this size, or else at the nearest smaller one, or else at the smallest."""
        return next((t for t in reversed(self._timings) if t.workers <= workers), self._timings[0])

    def gains(self, workers: int, most: int) -> list[tuple[int, float]]:
        """Returns the larger sizes that leave no worker superfluous, each with the part of a step that it saves."""
        if (workers, most) not in self._gains:
            step, sizes = self.step_seconds(workers), _sizes(self.virtual_nodes)
            self._gains[workers, most] = [(n, 1 - self.step_seconds(n) / step) for n in sizes if workers < n <= most]
        return self._gains[workers, most]


@lru_cache(maxsize=256)
def _sizes(virtual_nodes: int) -> list[int]:
    """Returns the worker counts at which the longest share gets shorter."""
    return sorted({math.ceil(virtual_nodes / share) for share in range(1, virtual_nodes + 1)})


@lru_cache(maxsize=1 << 16)
def uneven_seconds(virtual_nodes: int, workers: tuple[int, ...], node_seconds: tuple[float, ...]) -> float:
    """Returns the slowest worker's time under the best mapping, given how many workers there are of each speed."""
    kinds = [(count, seconds) for count, seconds in zip(workers, node_seconds, strict=True) if count]
    time = virtual_nodes / sum(count / seconds for count, seconds in kinds)
    while sum(count * nodes_within(time, seconds) for count, seconds in kinds) < virtual_nodes:
        time = min((nodes_within(time, seconds) + 1) * seconds for _, seconds in kinds)
    return time


def nodes_within(time: float, node_seconds: float) -> int:
    return int(time / node_seconds * (1 + 1e-12))
