"""Which examples belong to which virtual node, and which virtual nodes to which worker."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from virtualflow.core.mapping.tree import block_count


def even_counts(total: int, parts: int) -> list[int]:
    """Cuts `total` into `parts` counts that differ by at most one, the larger first."""
    size, larger = divmod(total, parts)
    return [size + (part < larger) for part in range(parts)]


def node_examples(batch_size: int, virtual_nodes: int, node: int) -> range:
    """Returns the rows of a batch that a virtual node takes. With fewer rows than nodes, the last nodes get none."""
    size, larger = divmod(batch_size, virtual_nodes)
    start = node * size + min(node, larger)
    return range(start, start + size + (node < larger))


@dataclass(frozen=True)
class Mapping:
    """How many virtual nodes each worker runs. Workers take consecutive runs, in the order of their ranks."""

    counts: Sequence[int]

    @classmethod
    def even(cls, virtual_nodes: int, workers: int) -> "Mapping":
        return cls(tuple(even_counts(virtual_nodes, workers)))

    @classmethod
    def aligned(cls, virtual_nodes: int, workers: int) -> "Mapping":
        """Returns a mapping with the same largest share as the even one, whose shares are made of larger blocks."""
        most, grain = -(-virtual_nodes // workers), 1
        while math.gcd(virtual_nodes, most) % (2 * grain) == 0 and virtual_nodes >= 2 * grain * workers:
            grain *= 2
        return cls(tuple(grain * count for count in even_counts(virtual_nodes // grain, workers)))

    @property
    def virtual_nodes(self) -> int:
        return sum(self.counts)

    @cached_property
    def depth(self) -> int:
        """The most blocks of the tree that a worker holds, and so the partial sums that each must send."""
        ends = [0, *itertools.accumulate(self.counts)]
        return max(block_count(start, stop, ends[-1]) for start, stop in itertools.pairwise(ends))

    def nodes(self, rank: int) -> range:
        start = sum(self.counts[:rank])
        return range(start, start + self.counts[rank])
