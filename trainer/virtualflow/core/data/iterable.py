"""Reads any Python iterable of batches, such as a generator or a Grain dataset."""

from collections.abc import Iterator
from typing import Any

from virtualflow.core.codec import Tree
from virtualflow.core.data.leaves import Leaves
from virtualflow.core.data.reader import Converter, Reader
from virtualflow.core.streams import Stream


class IterableReader(Reader):
    """Saves the iterator's state if it has `get_state` and `set_state`, as Grain's do. Other data is replayed."""

    def __init__(self, data: Any, converter: Converter, stream: Stream, virtual_nodes: int) -> None:
        super().__init__(converter, stream, virtual_nodes)
        self._data = data
        self._iterator: Any = None

    def open(self, pass_index: int) -> bool:
        if self._iterator is not None and isinstance(self._data, Iterator):
            return False
        self._iterator = iter(self._data)
        has_state = hasattr(self._iterator, "get_state") and hasattr(self._iterator, "set_state")
        # Grain's datasets are the only iterables that are known to keep nothing from one pass to the next.
        is_grain = any(kind.__module__.startswith("grain.") for kind in type(self._data).__mro__)
        if not (has_state and (is_grain or isinstance(self._data, Iterator))):
            self.hidden_state = f"the state of a {type(self._data).__name__} cannot be saved"
        return True

    def fetch(self, pass_index: int, index: int) -> Leaves | None:
        with self._stream.at(pass_index, index).as_globals():
            nested = next(self._iterator, None)
        return None if nested is None else self.converter.leaves(nested)

    def lasting(self) -> Tree:
        return self._iterator.get_state()

    def restore(self, saved: Tree) -> bool:
        self._iterator.set_state(saved["lasting"])
        return True

    def close(self) -> None:
        self._iterator = None
