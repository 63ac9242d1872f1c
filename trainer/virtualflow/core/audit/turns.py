"""Who checks which virtual nodes in an audit."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from virtualflow.core.mapping.mapping import Mapping

_GOLDEN = (math.sqrt(5) - 1) / 2


class Turn(NamedTuple):
    """What one member has to do with virtual nodes in one audit."""

    own: range
    """These are those of its own nodes that another member checks."""
    checked: range
    """These are the nodes of another member's that it checks."""


def turn_of(rank: int, kinds: Sequence[str], mapping: Mapping, number: int, whole: bool) -> Turn:
    """Each member checks another of its kind, a different one in each turn. Unless `whole`, it checks one node."""
    alike = [other for other, kind in enumerate(kinds) if kind == kinds[rank]]
    if len(alike) < 2:
        return Turn(range(0), range(0))
    partner = alike[(alike.index(rank) + 1 + number % (len(alike) - 1)) % len(alike)]
    nodes = map(mapping.nodes, (rank, partner))
    return Turn(*(run if whole else _one_of(run, number) for run in nodes))


def _one_of(nodes: range, number: int) -> range:
    """Picks one node, each once in as many turns as there are nodes.

    The step from one turn's node to the next is long, since each device has a run of neighbouring nodes.
    """
    count = len(nodes)
    jump = next(each for each in range(round(count * _GOLDEN), 2 * count + 1) if math.gcd(each, count) == 1)
    index = number * jump % count
    return nodes[index : index + 1]
