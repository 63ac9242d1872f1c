"""What a `Sequential` source needs to know about each kind of data that comes as whole batches."""

from collections.abc import Callable, Set
from typing import Any

from virtualflow.core.codec import Tree
from virtualflow.core.data.leaves import Leaves, cut, rows_of
from virtualflow.core.data.source import Batch
from virtualflow.core.streams import Stream


class Converter:
    """Turns the batches of one reader into a framework's leaves. The defaults suit leaves that are NumPy arrays."""

    def leaves(self, nested: Any) -> Leaves:
        """Returns a copy of a batch as flat leaves. A generator may refill its buffer while the batch is in use."""
        raise NotImplementedError

    def layout(self, first: Leaves, second: Leaves | None) -> Any:
        """Returns the source's `layout`, given its first two batches. It is called once, before `from_dense`."""

    def from_dense(self, arrays: list[Any]) -> Leaves:
        """Puts a batch together again from its `dense_arrays`, which is the form in which it was saved."""
        return arrays


class CannotSave(Exception):
    """The position within a pass cannot be saved. The text gives the cause, and becomes the end of a warning."""


class Reader:
    """Reads one kind of data batch by batch, and saves and restores its state.

    Only `fetch` and `start` run on another thread, and no other method runs during a `fetch`.
    """

    batches: int | None = None
    """The number of batches in one pass, if that is known and finite."""
    endless = False
    needs_first_pass = False
    starts_ahead = True
    """Whether `start` may run before the previous step's callbacks, because they cannot change its result."""
    shared: Set[int] = frozenset()
    """The ids of the objects that hold its `lasting` state, and might hold another reader's too."""
    obstacle: str | None = None
    """Why a position within a pass cannot be saved, so that a newcomer must replay that pass. Otherwise it is None."""
    hidden_state: str | None = None
    """Why not even the start of a pass can be saved, so that a newcomer must replay them all. Otherwise it is None."""

    def __init__(self, converter: Converter, stream: Stream, virtual_nodes: int) -> None:
        self.converter = converter
        self._stream = stream
        self._virtual_nodes = virtual_nodes

    def expect_passes(self, passes: int) -> None:
        """Raises `FatalError` if so many further passes for training would not be what the script describes."""

    def open(self, pass_index: int) -> bool:
        """Begins a pass.

        Returns False if it goes on where the last one stopped, with the batch that was fetched ahead.
        """
        raise NotImplementedError

    def fetch(self, pass_index: int, index: int) -> Leaves | None:
        """Returns the next batch, or None at the end of the pass."""
        raise NotImplementedError

    def inspect(self, first: Leaves, second: Leaves | None) -> Any:
        """Returns the source's `layout`. It is called once, with the first two batches."""
        return self.converter.layout(first, second)

    def start(self, leaves: Leaves, pass_index: int, index: int, nodes: range) -> Callable[[], Batch]:
        """Begins any work that is left on a fetched batch for these nodes, and returns a function that waits for it."""
        return lambda: Batch.whole(leaves, self._virtual_nodes)

    def settle(self) -> None:
        """Waits for any work that must not run at the same time as the script's callbacks."""

    def rows(self, first: Leaves) -> int:
        """Returns the batch size, given the first fetched batch."""
        return rows_of(first)

    def sample(self, first: Leaves, rows: int) -> Leaves:
        """Returns some rows of the first fetched batch, as a step would get them."""
        return cut(first, range(rows))

    def end_pass(self, pass_index: int) -> None:
        """Ends a pass, whether or not all its batches were read."""

    def close(self) -> None:
        """Stops any threads and processes of its own."""

    def review(self) -> None:
        """Brings `hidden_state` up to date."""

    def lasting(self) -> Tree:
        """Returns the state that outlives a pass."""

    def pass_start(self) -> Tree:
        """Returns `lasting()` if a newcomer might have to replay the coming pass, and otherwise None."""

    def snapshot(self) -> dict[str, Tree]:
        """Returns the `lasting` state and the `position` within the pass, or raises `CannotSave`."""
        return {"lasting": self.lasting(), "position": None}

    def restore(self, saved: Tree) -> bool:
        """Loads a saved position's `lasting` and, if it has one, its `position`. Returns False if they do not fit."""
        raise NotImplementedError
