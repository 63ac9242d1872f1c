"""Turns the data arguments of `fit`, `evaluate` and `predict` into a source."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from virtualflow.backends.tensorflow import numerics
from virtualflow.backends.tensorflow.data.arrays import Arrays, are_arrays
from virtualflow.backends.tensorflow.data.converter import KerasConverter
from virtualflow.backends.tensorflow.data.examples import is_sequence, table_of
from virtualflow.backends.tensorflow.data.preprocessed import Preprocessed, with_lists_as_arrays
from virtualflow.backends.tensorflow.data.py_dataset import PyDatasetReader
from virtualflow.backends.tensorflow.data.tf_dataset import DatasetReader
from virtualflow.backends.tensorflow.internals import tf_data
from virtualflow.backends.tensorflow.step.batch import standard
from virtualflow.core import codec, runtime
from virtualflow.core.data.checksums import checksum_of_array, checksum_of_files
from virtualflow.core.data.indexed import Indexed
from virtualflow.core.data.iterable import IterableReader
from virtualflow.core.data.reader import Reader
from virtualflow.core.data.sequential import Sequential
from virtualflow.core.data.source import Source
from virtualflow.core.data.table import Table
from virtualflow.core.errors import FatalError
from virtualflow.core.streams import Stream


def _comes_in_batches(data: Any) -> bool:
    if isinstance(data, tf.data.Dataset | keras.utils.PyDataset):
        return True
    if not is_sequence(data):
        return isinstance(data, Iterable)
    stages = [data] if type(data).__module__.startswith("grain.") else []
    for stage in stages:
        stages += stage.parents if hasattr(stage, "parents") else []
    return any("Batch" in type(stage).__name__ for stage in stages)


def _reader(data: Any, shuffle: bool, stream: Stream, virtual_nodes: int) -> Reader:
    if isinstance(data, tf.data.Dataset):
        return DatasetReader(data, stream, virtual_nodes)
    if isinstance(data, keras.utils.PyDataset):
        return PyDatasetReader(data, shuffle, stream, virtual_nodes)
    return IterableReader(data, KerasConverter(), stream, virtual_nodes)


def _checksums_of_tensors(data: Any) -> dict[str, str]:
    """Returns checksums of the numbers that a `tf.data` pipeline starts from, and of the files that it names."""
    stages = tf_data.stages_in(data) if isinstance(data, tf.data.Dataset) else []
    tensors = [tensor for stage in stages for tensor in tf_data.given_tensors(stage)]
    arrays = [np.asarray(tensor) for tensor in tensors if tensor.dtype.is_numeric or tensor.dtype.is_bool]
    checksums = [checksum_of_array(array, range(len(array)), standard) for array in arrays if len(array)]
    names = [name for tensor in tensors if tensor.dtype == tf.string for name in np.asarray(tensor).flat]
    found = {"tensors": checksums and _joined(checksums), "files": names and checksum_of_files(names)}
    return {part: value for part, value in found.items() if value}


def _checksums_of_table(table: Table, is_of_arrays: bool) -> dict[str, str]:
    checksums = table.checksums()
    if not is_of_arrays:
        return {"examples": _joined(checksums)} if checksums else {}
    parts = keras.utils.unpack_x_y_sample_weight(table.layout.nest(checksums))
    return dict(zip(("inputs", "targets", "sample weights"), map(_joined, parts), strict=True))


def _joined(checksums: Any) -> str:
    return codec.checksum(keras.tree.flatten(checksums))[:16]


@dataclass(frozen=True)
class Data:
    """The data arguments of one Keras call.

    `rows` selects a part of arrays, and `preprocess` is a model's preprocessor.
    """

    x: Any
    y: Any = None
    sample_weight: Any = None
    rows: range | None = None
    preprocess: Callable[..., Any] | None = None

    def for_model(self, model: keras.Model) -> "Data":
        """Returns the data as a KerasHub task would take it, if the model is such a task."""
        if not hasattr(model, "preprocess_samples"):
            return self
        y, weights = (part if are_arrays(part) else with_lists_as_arrays(part) for part in (self.y, self.sample_weight))
        if getattr(model, "preprocessor", None) is None:
            return Data(self.x, y, weights)
        return Data(with_lists_as_arrays(self.x), y, weights, preprocess=model.preprocess_samples)

    def split(self, fraction: float) -> tuple["Data", "Data"]:
        """Holds out the last rows for validation, as Keras does."""
        if not are_arrays(self.x):
            raise FatalError(f"validation_split needs arrays, not a {type(self.x).__name__}. Pass validation_data.")
        size = len(self._arrays())
        at = math.floor(size * (1.0 - fraction))
        if not 0 < at < size:
            raise FatalError(f"validation_split={fraction} leaves one side of {size} examples empty. Change it.")
        return replace(self, rows=range(at)), replace(self, rows=range(at, size))

    def open(
        self, batch_size: int | None, steps: int | None, shuffle: bool | str, stream: Stream, virtual_nodes: int
    ) -> Source:
        """Returns a source that suits the kind of data, and begins to read if the data comes in batches."""
        source = self._open(batch_size, steps, shuffle, stream, virtual_nodes)
        return Preprocessed(source, self.preprocess, stream.at("preprocess")) if self.preprocess else source

    def _open(
        self, batch_size: int | None, steps: int | None, shuffle: bool | str, stream: Stream, virtual_nodes: int
    ) -> Source:
        x = self.x
        whole = not (x is None or keras.tree.is_nested(x) or are_arrays(x))
        batched = whole and _comes_in_batches(x)
        single = whole and not batched
        if (batched or single) and (self.y is not None or self.sample_weight is not None):
            raise FatalError(f"y and sample_weight cannot go with a {type(x).__name__}. Make it yield (x, y, weight).")
        if batched:
            runtime.current().skipped_calls.catch_up()
            source = Sequential(_reader(x, bool(shuffle), stream, virtual_nodes))
            if source.endless and not steps:
                raise FatalError("The dataset never ends. Pass steps_per_epoch, validation_steps or steps.")
            if runtime.current().checks_data():
                source.checksums = source.checksum_first_batch(numerics.key()) | _checksums_of_tensors(x)
            return source
        table: Table = table_of(x) if single else self._arrays()
        batch_size = batch_size or (math.ceil(len(table) / steps) if steps else 32)
        indexed = Indexed(table, batch_size, shuffle, stream, virtual_nodes)
        if runtime.current().checks_data():
            indexed.checksums = _checksums_of_table(table, is_of_arrays=not single)
        return indexed

    def _arrays(self) -> Arrays:
        weights = self.sample_weight
        if weights is not None and keras.tree.is_nested(self.y) and not keras.tree.is_nested(weights):
            weights = keras.tree.map_structure(lambda _: self.sample_weight, self.y)
        nested = keras.utils.pack_x_y_sample_weight(self.x, self.y, weights)
        if self.x is None or not are_arrays(nested):
            raise FatalError(
                "x, y and sample_weight must be arrays, or tuples, lists or dicts of them. Use np.array()."
            )
        return Arrays(nested, self.rows)
