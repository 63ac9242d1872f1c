"""The checksum of a step's batch, for its record, though no worker may have read the whole batch.

Each virtual node's rows have a checksum, and these add up to the batch's. Members send their share in a control word.
"""

import threading
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import xxhash

from virtualflow.core.task import MAX_WORD, NO_OVERLAP, Group, GroupWrapper, Overlap, Summands, Total

DATA_SAMPLE = 1 << 14
"""About this many values of a longer array, from all its rows, go into the checksum."""


def node_checksum(arrays: Iterable[np.ndarray], node: int) -> int:
    """Returns the checksum of one virtual node's rows."""
    value = node
    for array in arrays:
        flat = array.ravel()
        if flat.size > DATA_SAMPLE:
            flat = flat[:: flat.size // DATA_SAMPLE | 1]
        value = xxhash.xxh3_64_intdigest(
            repr(flat.tolist()).encode() if flat.dtype.hasobject else flat.tobytes(), value
        )
    return value


def batch_checksum(shares: Iterable[int]) -> int:
    """Adds up the checksums of nodes, or members' sums of them. The result is never 0, which means unknown."""
    return sum(shares) & MAX_WORD or 1


class ChecksummingGroup(GroupWrapper):
    """A group for one step, in which each member adds the checksum of the rows that it has read to its exchanges.

    `checksum_of` returns a node's checksum. Without it, every sum's `compute` must call `note_rows`, since a redo gives
    a member nodes that it has not run before.
    """

    def __init__(self, group: Group, checksum_of: Callable[[int], int] | None = None) -> None:
        super().__init__(group)
        self._checksum_of = checksum_of
        self.checksum = 0
        """The whole batch's checksum, once an exchange has returned."""
        self._of_nodes: dict[int, int] = {}
        self._run: set[int] = set()
        self._lock = threading.Lock()

    def note_rows(self, node: int, arrays: Iterable[np.ndarray]) -> None:
        """Takes a node's rows, at the latest while it runs. Rows of other members' nodes, or repeats, are not read."""
        if self._lacks(node):
            self._of_nodes[node] = node_checksum(arrays, node)

    def sum(
        self, compute: Callable[[int], Summands], words: Sequence[int] = (), overlap: Overlap = NO_OVERLAP
    ) -> Total:
        said = [*words, 0] if self.nodes else list(words)

        def compute_and_note(node: int) -> Summands:
            result = compute(node)
            # A redo changes this worker's nodes, and only those that it has now may count.
            with self._lock:
                self._run.add(node)
                # All at once, since a node's run drives this code out of the processor's caches.
                if (nodes := self.nodes) and self._run.issuperset(nodes):
                    if self._checksum_of:
                        self._of_nodes |= {each: self._checksum_of(each) for each in nodes if self._lacks(each)}
                    said[len(words) :] = [sum(self._of_nodes.get(each, 0) for each in nodes) & MAX_WORD]
            return result

        total = self.inner.sum(compute_and_note, said, overlap)
        self.checksum = batch_checksum(member[-1] for member in total.words)
        return Total(total.sums, [member[: len(words)] for member in total.words])

    def _lacks(self, node: int) -> bool:
        return node in self.nodes and node not in self._of_nodes
