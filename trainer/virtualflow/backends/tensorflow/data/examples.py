"""Examples that are read one by one, and decoded and augmented on the worker that needs them."""

import sys
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from virtualflow.backends.tensorflow.data.arrays import Arrays, are_arrays
from virtualflow.backends.tensorflow.internals.keras_variables import global_seeds
from virtualflow.backends.tensorflow.step.batch import Layout, leaves_of, spec_of, standard
from virtualflow.backends.tensorflow.step.functions.graphs import refuse_hidden_state
from virtualflow.backends.tensorflow.step.node.seeded_scope import SeededScope
from virtualflow.core.data.checksums import checksums_of_sample
from virtualflow.core.data.leaves import Leaves
from virtualflow.core.data.table import Indexes, Table
from virtualflow.core.errors import FatalError
from virtualflow.core.streams import Stream

_IN_FLIGHT = 16


def is_sequence(data: Any) -> bool:
    return hasattr(data, "__len__") and hasattr(data, "__getitem__")


def _as_arrays(example: Any) -> Any:
    """Converts an example's parts to arrays. Tuples and dicts nest the parts, and a list of numbers is one array."""
    if isinstance(example, dict):
        return {key: _as_arrays(part) for key, part in example.items()}
    if isinstance(example, tuple) or (isinstance(example, list) and example and hasattr(example[0], "shape")):
        return tuple(map(_as_arrays, example))
    # NumPy's own string types would drop the zero bytes at the end of a record.
    return np.array(example, object) if isinstance(example, bytes | str) else np.asarray(example)


class Items(Table):
    """A table of anything that has `__len__` and `__getitem__`, in which each item is one example."""

    def __init__(self, items: Any) -> None:
        if not len(items):
            raise FatalError(f"The {type(items).__name__} has no examples. Check its path.")
        if len(items) == sys.maxsize:
            raise FatalError(f"The {type(items).__name__} never ends. Remove its .repeat(): epochs repeat it.")
        self._items = items
        with Stream(()).as_globals():
            self.layout = Layout.of(_as_arrays(items[0]), lambda leaf: spec_of(standard(leaf[None])))

    def __len__(self) -> int:
        return len(self._items)

    def take(self, indexes: Indexes, stream: Stream) -> Leaves:
        with stream.as_globals():
            examples = [leaves_of(_as_arrays(self._items[int(index)])) for index in indexes]
        for index, example in zip(indexes, examples, strict=True):
            shapes, expected = [leaf.shape for leaf in example], [tuple(spec.shape[1:]) for spec in self.layout.specs]
            if shapes != expected:
                raise FatalError(
                    f"Example {index} has shapes {shapes}, but example 0 has {expected}. Pad or resize them."
                )
        stacks = map(standard, map(np.stack, zip(*examples, strict=True)))
        types = [spec.dtype.as_numpy_dtype for spec in self.layout.specs]
        return [stack.astype(kind, casting="same_kind") for stack, kind in zip(stacks, types, strict=True)]

    def checksums(self) -> list[str]:
        return checksums_of_sample(self)


class Transformed(Table):
    """A table that passes each example of another through a traced function, with a seed of the example's own."""

    def __init__(self, table: Table, transform: Callable[[Any, tf.Tensor], Any]) -> None:
        self._table = table

        def one(key: tf.Tensor, *leaves: tf.Tensor) -> Any:
            with SeededScope(key[0]):
                example = transform(table.layout.nest(leaves), key[1])
            return tf.nest.map_structure(tf.convert_to_tensor, keras.tree.lists_to_tuples(example))

        global_seeds()
        singles = [tf.TensorSpec(spec.shape[1:], spec.dtype) for spec in table.layout.specs]
        single = tf.function(one).get_concrete_function(tf.TensorSpec([2, 2], tf.int64), *singles)
        refuse_hidden_state(single.graph, "The transform")
        outputs = single.structured_outputs
        if any(output.shape.rank is None for output in leaves_of(outputs)):
            raise FatalError("The transform returns a tensor of unknown shape. Give it one with tf.ensure_shape.")
        self.layout = Layout.of(outputs, lambda output: tf.TensorSpec([None, *output.shape], output.dtype))

        def many(key: tf.Tensor, *leaves: tf.Tensor) -> list[tf.Tensor]:
            keys = tf.random.stateless_uniform([tf.shape(leaves[0])[0], 2, 2], key, 0, 2**31 - 1, tf.int64)
            types = [spec.dtype for spec in self.layout.specs]
            results: list[tf.Tensor] = tf.map_fn(
                lambda row: leaves_of(single(*row)),
                (keys, *leaves),
                fn_output_signature=types,
                parallel_iterations=_IN_FLIGHT,
            )
            return results

        self._many = tf.function(many, autograph=False).get_concrete_function(
            tf.TensorSpec([2], tf.int64), *table.layout.specs
        )

    def __len__(self) -> int:
        return len(self._table)

    def take(self, indexes: Indexes, stream: Stream) -> Leaves:
        leaves = self._table.take(indexes, stream)
        with tf.device("/device:CPU:0"):
            results = self._many(tf.constant(stream.at("transform").key(), tf.int64), *map(tf.constant, leaves))
        return [np.asarray(result) for result in results]

    def checksums(self) -> list[str]:
        return self._table.checksums()

    def untransformed(self) -> Table:
        return self._table


class Examples:
    """Data of which each worker reads only its own share, and which a newcomer joins without replaying it.

    `source` is anything with `__len__` and `__getitem__`, such as `vf.TFRecords`, or arrays in a tuple or dict.
    `transform(example, seed)` decodes and augments one example with TensorFlow operations, and returns `x`, `(x, y)` or
    `(x, y, sample_weight)`. `seed` is for `tf.image.stateless_*` and the like; Keras's random layers need none. The
    draws differ from epoch to epoch, and do not depend on the workers.
    """

    def __init__(self, source: Any, transform: Callable[[Any, tf.Tensor], Any] | None = None) -> None:
        arrays = not isinstance(source, list) and are_arrays(source)
        if not (arrays or is_sequence(source)) or isinstance(source, keras.utils.PyDataset):
            raise FatalError(
                f"vf.Examples needs arrays or a sequence of single examples, not a {type(source).__name__}."
            )
        table: Table = Arrays(source) if arrays else Items(source)
        self._table = Transformed(table, transform) if transform else table

    def __len__(self) -> int:
        return len(self._table)


def table_of(source: Any) -> Table:
    """Returns the table of an `Examples`, or of anything that could be its source."""
    return (source if isinstance(source, Examples) else Examples(source))._table
