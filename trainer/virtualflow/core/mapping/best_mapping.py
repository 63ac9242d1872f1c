"""The mapping that makes a step shortest on workers of uneven speed.

Every member works it out for itself, and all must get the same. So times are whole numbers, of any one unit.
"""

import bisect
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from virtualflow.core.mapping.mapping import Mapping
from virtualflow.core.mapping.tree import block_count

MAX_SEARCHED = 256
"""Up to this many virtual nodes, the best of all mappings is found. With more, shares have a common grain."""

_NEVER = np.iinfo(np.int64).max


class Speed(NamedTuple):
    """How long a worker takes for a step, given its number of virtual nodes."""

    round: int
    """The time of one virtual node, or of as many side by side as the worker has threads."""
    threads: int = 1
    rest: int = 0
    """The worker's own time in a step that no mapping changes: the update, and callbacks."""

    def time(self, nodes: int) -> int:
        return self.rest + -(-nodes // self.threads) * self.round


def step_time(mapping: Mapping, speeds: Sequence[Speed], transfer: int) -> int:
    """Returns a step's time. Each partial sum that a worker sends takes one `transfer`, and so does the total."""
    return max(map(Speed.time, speeds, mapping.counts)) + (transfer and transfer * (mapping.depth + 1))


def best_mapping(speeds: Sequence[Speed], virtual_nodes: int, transfer: int) -> Mapping:
    """Returns the mapping with the shortest `step_time`.

    Shares that lie on aligned blocks leave fewer partial sums, which may be worth a longer wait for the slowest.
    """
    levels = (virtual_nodes // len(speeds)).bit_length() if transfer else 1
    mappings = [fastest(speeds, virtual_nodes, grain=1 << level) for level in range(levels)]
    mappings.append(Mapping.even(virtual_nodes, len(speeds)))
    times = [step_time(mapping, speeds, transfer) for mapping in mappings]
    if transfer and virtual_nodes <= MAX_SEARCHED:
        for depth in range(1, mappings[0].depth):
            if found := _search(speeds, virtual_nodes, depth, min(times) - transfer * (depth + 1)):
                mappings.append(found)
                times.append(step_time(found, speeds, transfer))
    return mappings[times.index(min(times))]


def fastest(speeds: Sequence[Speed], virtual_nodes: int, grain: int = 1, least: int = 1) -> Mapping:
    """Minimises the slowest worker's time, giving each `least` or more runs of `grain` nodes."""
    runs = -(-virtual_nodes // grain)
    rounds, threads, rests = np.array(speeds, np.int64).T

    def runs_within(time: int) -> NDArray[np.int64]:
        return np.maximum(least, (time - rests) // rounds * threads // grain)

    time = bisect.bisect_left(range(speeds[0].time(runs * grain) + 1), runs, key=lambda time: runs_within(time).sum())
    counts = runs_within(time - 1)
    spare = np.minimum(np.cumsum(runs_within(time) - counts), runs - counts.sum())
    counts = (counts + np.diff(spare, prepend=0)) * grain
    counts[-1] -= runs * grain - virtual_nodes
    return Mapping(tuple(counts.tolist()))


def _search(speeds: Sequence[Speed], virtual_nodes: int, depth: int, limit: int) -> Mapping | None:
    """Returns the fastest mapping in which no worker holds over `depth` blocks or takes `limit`, if there is one."""
    most = [min(virtual_nodes, (limit - 1 - speed.rest) // speed.round * speed.threads) for speed in speeds]
    if min(most) < 1 or sum(most) < virtual_nodes:
        return None
    counts = np.arange(1, max(most) + 1)[:, None]
    starts = np.where(_block_counts(virtual_nodes)[: max(most)] <= depth, np.arange(virtual_nodes + 1) - counts, -1)
    # slowest[n] is the least time in which the workers so far run the first n nodes. Its last item is out of reach.
    slowest = np.full(virtual_nodes + 2, _NEVER)
    slowest[0], choices = 0, []
    for speed, count in zip(speeds, most, strict=True):
        times = np.maximum(slowest[starts[:count]], speed.time(counts[:count]))  # type: ignore[arg-type]
        slowest[:-1] = times.min(axis=0)
        choices.append(times)
    if slowest[virtual_nodes] == _NEVER:
        return None
    shares, left = [], virtual_nodes
    for times in reversed(choices):
        shares.append(int(times[:, left].argmin()) + 1)
        left -= shares[-1]
    return Mapping(tuple(reversed(shares)))


@lru_cache(maxsize=4)
def _block_counts(virtual_nodes: int) -> NDArray[np.int64]:
    """Returns the number of blocks in each run of nodes, indexed by the run's length less one and by its end."""
    ends = range(virtual_nodes + 1)
    return np.array(
        [[block_count(end - n, end, virtual_nodes) if n <= end else _NEVER for end in ends] for n in ends[1:]]
    )
