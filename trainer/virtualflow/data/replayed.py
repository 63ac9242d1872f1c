"""Data that comes as whole batches, in an order of its own: `tf.data.Dataset`, `PyDataset` and generators.

Every worker reads all of it. Such data remembers its past (a shuffle's epoch, a random layer's counter), so a newcomer
must do to it exactly what the others did. To make that possible, a worker always reads precisely one batch ahead.
"""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from virtualflow import runtime
from virtualflow.compat.tf_graphs import dataset_graphs, is_none_spec
from virtualflow.errors import FatalError
from virtualflow.step.batch import Batch, Layout, Leaves, cut, is_composite, leaves_of, rows_of, spec_of, standard
from virtualflow.step.graphs import hidden_randomness
from virtualflow.step.streams import Stream, globals_state


def _warn_of_repeated_draws(dataset: tf.data.Dataset) -> None:
    if operation := next(filter(None, map(hidden_randomness, dataset_graphs(dataset))), None):
        runtime.current().warn(
            "RepeatedAugmentation",
            f"The dataset uses {operation}. With a global seed, TensorFlow starts its draws afresh for each "
            "pass over the data. Use Keras's random layers, or vf.Examples with a transform.",
        )


def _warn_of_shared_draws() -> None:
    runtime.current().warn(
        "SharedRandomness",
        "The dataset draws from random or numpy.random on TensorFlow's threads, in a race with all other code that "
        "uses them, so its batches may differ from run to run. Give it its own np.random.default_rng(seed).",
    )


def _py_dataset_turn(data: keras.utils.PyDataset, shuffle: bool, stream: Stream) -> Iterator[Any]:
    data.on_epoch_begin()
    count = data.num_batches
    if count is None:
        yield from map(data.__getitem__, range(2**62))
    else:
        yield from (data[int(index)] for index in (stream.permutation(count) if shuffle else range(count)))


class Replayed:
    """A `Source` that can reach a batch only by reading all before it."""

    replayed = True

    def __init__(self, data: Any, shuffle: bool, stream: Stream, virtual_nodes: int) -> None:
        self._data = data
        self._shuffle = shuffle
        self._stream = stream
        self._virtual_nodes = virtual_nodes
        self._reader = ThreadPoolExecutor(1, "virtualflow-input")
        self.batches: int | None = None
        self.endless = False
        if isinstance(data, tf.data.Dataset):
            _warn_of_repeated_draws(data)
            count = int(data.cardinality())
            self.batches, self.endless = count if count >= 0 else None, count == tf.data.INFINITE_CARDINALITY
        elif isinstance(data, keras.utils.PyDataset):
            self.batches, self.endless = data.num_batches, data.num_batches is None
        self.size = f"{self.batches or 'uncounted'} batches"

        # An iterator opened only for a look would be part of the data's past, so this one serves the first turn.
        self._turn = -1
        before = globals_state()
        self._open()
        self._first = self._current
        self.batch_size = rows_of(self._first)
        if isinstance(data, tf.data.Dataset):
            if globals_state() != before:
                _warn_of_shared_draws()
            specs = tf.nest.map_structure(_present, data.element_spec)
            self.layout = Layout.of(specs, spec_of)
        else:
            second = iter(self._next.result() or self._first)
            self.layout = Layout.of(self._nested, lambda leaf: _covering(standard(leaf), next(second)))

    def sample(self, rows: int) -> Leaves:
        return cut(self._first, range(min(rows, self.batch_size)))

    def read(self, turn: int, index: int, nodes: range) -> Batch:
        if turn == self._turn + 1:
            self._open()
        if turn != self._turn or index < self._index:
            raise RuntimeError("The job went back to an earlier step, and this worker's dataset cannot be rewound.")
        while self._index < index:
            self._step_forward()
        return Batch.whole(self._current, self._virtual_nodes)

    def ends_after(self, index: int) -> bool:
        return self._next.result() is None

    def close(self) -> None:
        self._next.exception()
        self._reader.shutdown()
        del self._iterator
        self._end_turn()

    def _open(self) -> None:
        resumed = self._turn >= 0 and isinstance(self._data, Iterator)
        if self._turn >= 0:
            self._next.result()
            self._end_turn()
        self._turn += 1
        self._index = -1
        if not resumed:
            if isinstance(self._data, keras.utils.PyDataset):
                self._iterator = _py_dataset_turn(self._data, self._shuffle, self._stream.at("order", self._turn))
            else:
                self._iterator = iter(self._data)
            self._next: Future[Leaves | None] = self._reader.submit(self._fetch, 0)
        self._step_forward()

    def _end_turn(self) -> None:
        if isinstance(self._data, keras.utils.PyDataset):
            with self._stream.at("end", self._turn).as_globals():
                self._data.on_epoch_end()

    def _step_forward(self) -> None:
        leaves = self._next.result()
        if leaves is None:
            raise FatalError(
                f"The data has no batch {self._index + 1} in pass {self._turn + 1}. Check that it is not empty and is "
                "the same on every worker. A generator must last for all epochs: loop it, and pass steps_per_epoch."
            )
        self._current = leaves
        self._index += 1
        self._next = self._reader.submit(self._fetch, self._index + 1)

    def _fetch(self, index: int) -> Leaves | None:
        if isinstance(self._data, tf.data.Dataset):
            nested = next(self._iterator, None)
            return (
                None
                if nested is None
                else [leaf if is_composite(leaf) else np.asarray(leaf) for leaf in leaves_of(nested)]
            )
        with self._stream.at(self._turn, index).as_globals():
            nested = next(self._iterator, None)
        if nested is None:
            return None
        self._nested = keras.tree.lists_to_tuples(nested)
        # Copied, since a generator may fill the same buffer again while this batch is in use.
        return [leaf if is_composite(leaf) else leaf.copy() for leaf in map(standard, leaves_of(nested))]


def _present(spec: tf.TypeSpec) -> tf.TypeSpec | None:
    return None if is_none_spec(spec) else spec


def _covering(first: Any, second: Any) -> tf.TypeSpec:
    """As in Keras, an axis may vary if it differs between the first two batches."""
    return spec_of(first).most_specific_common_supertype([spec_of(second)])
