"""Adding up blocks that come in any order, a few vectors at a time, with the bits of a fixed order."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from functools import lru_cache, reduce
from typing import Generic, NamedTuple, TypeVar

from virtualflow.core.mapping.tree import fold

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


class Pairing(NamedTuple):
    """The additions that join some blocks into fewer and larger ones."""

    partners: Mapping[range, range]
    """This maps each block to the one that it is added to."""
    tops: list[range]
    """The blocks that are left after all the additions."""


@lru_cache(256)
def pairing(leaves: tuple[range, ...], virtual_nodes: int, exact: bool = True) -> Pairing:
    """Pairs blocks as far as the tree allows. If not `exact`, it pairs each with the sum of all before it."""
    partners: dict[range, range] = {}

    def pair(left: range, right: range) -> range:
        partners[left], partners[right] = right, left
        return range(left.start, right.stop)

    if not exact:
        return Pairing(partners, [reduce(pair, leaves)])
    return Pairing(partners, [top for top, _ in fold(zip(leaves, leaves, strict=True), virtual_nodes, pair)])


class Tally(Generic[K, T]):
    """Adds each block's values to its partner's as soon as both have come.

    Values under different keys never meet. `on_top` gets each key of each top block once, when its sum is whole.
    """

    def __init__(
        self, partners: Mapping[range, range], add: Callable[[T, T], T], on_top: Callable[[range, dict[K, T]], None]
    ) -> None:
        self._partners = partners
        self._add = add
        self._on_top = on_top
        self._waiting: dict[range, dict[K, T]] = defaultdict(dict)
        self._lock = threading.Lock()

    def put(self, block: range, values: dict[K, T]) -> None:
        """Takes some of a block's values. Any thread may call it, and does the additions that have become possible."""
        while values and (partner := self._partners.get(block)):
            with self._lock:
                waiting = self._waiting[partner]
                theirs = {key: waiting.pop(key) for key in values if key in waiting}
                self._waiting[block] |= {key: value for key, value in values.items() if key not in theirs}
            left, right = (values, theirs) if block.start < partner.start else (theirs, values)
            values = {key: self._add(left.pop(key), right.pop(key)) for key in list(theirs)}
            block = range(min(block.start, partner.start), max(block.stop, partner.stop))
        if values:
            self._on_top(block, values)
