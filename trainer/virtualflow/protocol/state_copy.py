"""Whose state a forming group takes. All read the same hellos, so all come to the same answer."""

from collections.abc import Mapping
from typing import NamedTuple

from virtualflow.protocol.board_messages import Hello
from virtualflow_api.messages import Membership


class StateCopy(NamedTuple):
    source: int
    """The member or donor that is furthest on. If none holds the state, this one originates it."""
    receivers: list[int]


def plan_state_copy(membership: Membership, hellos: Mapping[int, Hello]) -> StateCopy:
    source = max(hellos, key=lambda worker: (hellos[worker].tick, worker == membership.chief, -worker))
    best = hellos[source]

    def differs(hello: Hello) -> bool:
        return best.tick < 0 or (hello.tick, hello.checksum) != (best.tick, best.checksum)

    return StateCopy(source, [m for m in membership.member_ids if m != source and differs(hellos[m])])
