"""Whose state a forming group takes, and which part of it each of several members sends to a newcomer."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from virtualflow.core import codec
from virtualflow.core.codec import Tree
from virtualflow.core.protocol.peer_messages import Handshake
from virtualflow_api.messages import Membership

SHARED_BYTES = 1 << 18


class StateCopy(NamedTuple):
    """Whose state a forming group takes, and which members need a copy."""

    source: int
    """The member or leaving worker that is furthest on. If none holds the state, this one originates it."""
    receivers: list[int]


def plan_state_copy(membership: Membership, handshakes: Mapping[int, Handshake]) -> StateCopy:
    """Decides who copies whose state. All read the same handshakes, so all come to the same answer."""
    source = max(handshakes, key=lambda worker: (handshakes[worker].iteration, worker == membership.chief, -worker))
    best = handshakes[source]

    def differs(handshake: Handshake) -> bool:
        return best.iteration < 0 or (handshake.iteration, handshake.checksum) != (best.iteration, best.checksum)

    return StateCopy(source, [m for m in membership.member_ids if m != source and differs(handshakes[m])])


def share_of(state: Tree, index: int, count: int) -> Tree:
    """Returns one of `count` shares. Large arrays are dealt out by their sizes, and the first share has the rest."""
    large = [
        (p, leaf) for p, leaf in codec.leaves(state) if isinstance(leaf, np.ndarray) and leaf.nbytes >= SHARED_BYTES
    ]
    shares: list[dict[codec.Path, Tree]] = [{} for _ in range(count)]
    sizes = [0] * count
    for path, array in sorted(large, key=lambda each: -each[1].nbytes):
        least = sizes.index(min(sizes))
        shares[least][path], sizes[least] = array, sizes[least] + array.nbytes
    holes = [path for path, _ in large]
    return {
        "arrays": shares[index],
        "holes": holes,
        "rest": None if index else codec.replaced(state, dict.fromkeys(holes)),
    }


def from_shares(shares: Sequence[Tree]) -> Tree:
    """Puts a state together. Returns None if the script keeps other arrays on one member than on another."""
    arrays = {path: array for share in shares for path, array in share["arrays"].items()}
    return codec.replaced(shares[0]["rest"], arrays) if arrays.keys() == set(shares[0]["holes"]) else None
