"""Reads arrays, memory maps, tensors and data frames, which may be nested in tuples, lists and dicts."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from virtualflow.backends.tensorflow.step.batch import Layout, leaves_of, spec_of, standard
from virtualflow.core.data.checksums import checksum_of_array
from virtualflow.core.data.leaves import Leaves, gather, rows_of
from virtualflow.core.data.table import Indexes, Table
from virtualflow.core.streams import Stream


def are_arrays(nested: Any) -> bool:
    return all(
        hasattr(leaf, "shape") and (hasattr(leaf, "dtype") or hasattr(leaf, "iloc")) for leaf in leaves_of(nested)
    )


def _readable(leaf: Any) -> Any:
    if hasattr(leaf, "iloc"):
        return leaf.to_numpy().reshape(len(leaf), -1)  # Keras gives a pandas series a second axis, too.
    if hasattr(leaf, "tocsr"):
        return leaf.tocsr()
    return leaf.numpy() if isinstance(leaf, tf.Tensor | tf.Variable) else leaf


class Arrays(Table):
    """A table of arrays that have one row for each example. `rows` limits it to a part of them."""

    def __init__(self, nested: Any, rows: range | None = None) -> None:
        self._leaves = [_readable(leaf) for leaf in leaves_of(nested)]
        self._rows = range(rows_of(self._leaves)) if rows is None else rows
        self.in_memory = all(type(leaf) is np.ndarray for leaf in self._leaves)
        first = iter(self.take(np.arange(min(1, len(self._rows))), Stream(())))
        self.layout = Layout.of(keras.tree.lists_to_tuples(nested), lambda _: spec_of(next(first)))

    def __len__(self) -> int:
        return len(self._rows)

    def take(self, indexes: Indexes, stream: Stream) -> Leaves:
        return [standard(gather(leaf, indexes + self._rows.start)) for leaf in self._leaves]

    def checksums(self) -> list[str]:
        return [checksum_of_array(leaf, self._rows, standard) for leaf in self._leaves]
