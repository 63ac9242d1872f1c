"""The few integers that each member adds to every exchange."""

from collections.abc import Sequence
from typing import NamedTuple

from virtualflow.core.mapping.balancer import TimingSummary

_TIMING_END = 1 + len(TimingSummary._fields)


class ControlWords(NamedTuple):
    """What a member says in every exchange: whether it knows a newer membership, its speed, and its task's words."""

    has_newer_membership: bool
    timing: TimingSummary
    task: Sequence[int]

    def pack(self) -> list[int]:
        return [int(self.has_newer_membership), *self.timing, *self.task]

    @classmethod
    def unpack(cls, words: Sequence[int]) -> "ControlWords":
        return cls(bool(words[0]), TimingSummary(*words[1:_TIMING_END]), words[_TIMING_END:])
