"""Who checks which virtual nodes in an audit."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from virtualflow.core.mapping.mapping import Mapping

_GOLDEN = (math.sqrt(5) - 1) / 2


class Turn(NamedTuple):
    own: range
    """Those of its own nodes that another member checks."""
    checked: range
    """Those of another member's that it checks."""


def turn_of(rank: int, kinds: Sequence[str], mapping: Mapping, number: int, whole: bool) -> Turn:
    """Members check only their like, each another one in each turn. If not `whole`, they check one node."""
    alike = [other for other, kind in enumerate(kinds) if kind == kinds[rank]]
    if len(alike) < 2:
        return Turn(range(0), range(0))
    partner = alike[(alike.index(rank) + 1 + number % (len(alike) - 1)) % len(alike)]
    nodes = map(mapping.nodes, (rank, partner))
    return Turn(*(run if whole else _one_of(run, number) for run in nodes))


def _one_of(nodes: range, number: int) -> range:
    """Each comes once in as many turns as there are nodes. The stride is long, since each device has a run of them."""
    count = len(nodes)
    multi_step = next(each for each in range(round(count * _GOLDEN), 2 * count + 1) if math.gcd(each, count) == 1)
    index = number * multi_step % count
    return nodes[index : index + 1]
