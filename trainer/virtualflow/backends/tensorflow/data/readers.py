"""What a `Sequential` source needs to know of each kind of data, and the kinds that are plain Python iterables."""

from collections.abc import Callable, Iterator, Set
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from virtualflow.backends.tensorflow.step.batch import (
    Batch,
    Layout,
    Leaves,
    cut,
    is_composite,
    leaves_of,
    rows_of,
    spec_of,
    standard,
)
from virtualflow.backends.tensorflow.step.streams import Stream
from virtualflow.core.codec import Tree


class CannotSave(Exception):
    """The position within a turn. The text completes a warning."""


class Reader:
    """Only `fetch` and `start` run on another thread, and nothing else runs during a `fetch`."""

    batches: int | None = None
    endless = False
    needs_first_turn = False
    starts_ahead = True
    """Whether `start` gives the same before the callbacks of the step before as after them."""
    shared: Set[int] = frozenset()
    """The ids of what holds its `lasting` state, and might hold another reader's too."""
    obstacle: str | None = None
    """Why a position within a turn cannot be saved, so that the turn must be replayed."""
    hidden_state: str | None = None
    """Why not even the start of a turn can."""
    specs: list[tf.TypeSpec]
    """Of what `fetch` returns."""

    def __init__(self, stream: Stream, virtual_nodes: int) -> None:
        self._stream = stream
        self._virtual_nodes = virtual_nodes

    def expect_passes(self, passes: int) -> None:
        """Raises `FatalError` if so many further passes for training would not be what the script describes."""

    def open(self, turn: int) -> bool:
        """Returns False if the turn goes on where the last one stopped, with the batch that was fetched ahead."""
        raise NotImplementedError

    def fetch(self, turn: int, index: int) -> Leaves | None:
        raise NotImplementedError

    def inspect(self, first: Leaves, second: Leaves | None) -> Layout:
        """Called once, with the first two batches. As in Keras, an axis may vary if it differs between them."""
        pairs = zip(first, second or first, strict=True)
        self.specs = [spec_of(one).most_specific_common_supertype([spec_of(other)]) for one, other in pairs]
        return Layout(self._nesting, self.specs)

    def start(self, leaves: Leaves, turn: int, index: int, nodes: range) -> Callable[[], Batch]:
        """Begins whatever work is left on a fetched batch, for these nodes."""
        return lambda: Batch.whole(leaves, self._virtual_nodes)

    def settle(self) -> None:
        """Waits for work that callbacks must not overlap."""

    def rows(self, first: Leaves) -> int:
        return rows_of(first)

    def sample(self, first: Leaves, rows: int) -> Leaves:
        return cut(first, range(rows))

    def end_turn(self, turn: int) -> None:
        pass

    def close(self) -> None:
        pass

    def review(self) -> None:
        """Brings `hidden_state` up to date."""

    def lasting(self) -> Tree:
        """The state that outlives a turn."""

    def turn_start(self) -> Tree:
        """`lasting`, if a newcomer might have to replay the turn that is about to begin."""

    def snapshot(self) -> dict[str, Tree]:
        """With `lasting`, and the `position` within the turn."""
        return {"lasting": self.lasting(), "position": None}

    def restore(self, mark: Tree) -> bool:
        """Takes a mark's `lasting`, and its `position` if it has one. Returns False if that does not fit."""
        raise NotImplementedError

    def pack(self, *batches: Leaves | None) -> Tree:
        return [b and [np.asarray(part) for part in tf.nest.flatten(b, expand_composites=True)] for b in batches]

    def unpack(self, packed: Tree) -> list[Any]:
        def leaves(parts: list[Any]) -> Leaves:
            return list(tf.nest.pack_sequence_as(self.specs, parts, expand_composites=True))

        return [parts and leaves(parts) for parts in packed]

    def _own_copy(self, nested: Any) -> Leaves:
        """A generator may fill the same buffer again while this batch is in use."""
        self._nesting = Layout.of(keras.tree.lists_to_tuples(nested), lambda leaf: leaf).nesting
        return [leaf if is_composite(leaf) else leaf.copy() for leaf in map(standard, leaves_of(nested))]


class IterableReader(Reader):
    """An iterator's state travels if it has `get_state` and `set_state`, as Grain's have."""

    def __init__(self, data: Any, stream: Stream, virtual_nodes: int) -> None:
        super().__init__(stream, virtual_nodes)
        self._data = data
        self._iterator: Any = None

    def open(self, turn: int) -> bool:
        if self._iterator is not None and isinstance(self._data, Iterator):
            return False
        self._iterator = iter(self._data)
        has_state = hasattr(self._iterator, "get_state") and hasattr(self._iterator, "set_state")
        # Only of Grain's datasets is it known that they keep nothing from one pass to the next.
        is_grain = any(kind.__module__.startswith("grain.") for kind in type(self._data).__mro__)
        if not (has_state and (is_grain or isinstance(self._data, Iterator))):
            self.hidden_state = f"the state of a {type(self._data).__name__} cannot be saved"
        return True

    def fetch(self, turn: int, index: int) -> Leaves | None:
        with self._stream.at(turn, index).as_globals():
            nested = next(self._iterator, None)
        return None if nested is None else self._own_copy(nested)

    def lasting(self) -> Tree:
        return self._iterator.get_state()

    def restore(self, mark: Tree) -> bool:
        self._iterator.set_state(mark["lasting"])
        return True

    def close(self) -> None:
        self._iterator = None
