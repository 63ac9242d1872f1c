"""Batches as TensorFlow and Keras see them: their nesting and types, and their sparse and ragged tensors."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from virtualflow.core.data.leaves import Leaves, components, gather, row_count, slice_rows


@dataclass(frozen=True)
class Layout:
    """The nesting, types and shapes of a batch of any number of rows."""

    nesting: Any
    specs: list[tf.TypeSpec]

    @classmethod
    def of(cls, nested: Any, spec_of: Callable[[Any], tf.TypeSpec]) -> "Layout":
        nesting = keras.tree.map_structure(lambda leaf: leaf is not None, nested)
        return cls(nesting, [spec_of(leaf) for leaf in leaves_of(nested)])

    def nest(self, leaves: Iterable[Any]) -> Any:
        """Puts flat leaves back into the nesting of a batch."""
        remaining = iter(leaves)
        flat = [next(remaining) if present else None for present in keras.tree.flatten(self.nesting)]
        return keras.tree.pack_sequence_as(self.nesting, flat)


def leaves_of(nested: Any) -> Leaves:
    return [leaf for leaf in keras.tree.flatten(nested) if leaf is not None]


def is_composite(leaf: Any) -> bool:
    return isinstance(leaf, tf.RaggedTensor | tf.SparseTensor)


def joined(parts: Sequence[Leaves]) -> Leaves:
    """Returns the rows of several nodes, one after the other."""

    def join(*leaves: Any) -> Any:
        if isinstance(leaves[0], tf.SparseTensor):
            return tf.sparse.concat(0, list(leaves))
        return np.concatenate(leaves) if isinstance(leaves[0], np.ndarray) else tf.concat(leaves, 0)

    return list(map(join, *parts))


def standard(leaf: Any) -> Any:
    """Converts an array to the type that Keras would feed the model."""
    if is_composite(leaf):
        return leaf
    if hasattr(leaf, "tocoo"):
        matrix = leaf.tocoo()
        indices = np.stack([matrix.row, matrix.col], 1)
        return tf.sparse.reorder(tf.SparseTensor(indices, standard(matrix.data), matrix.shape))
    array = np.asarray(leaf)
    if array.dtype.kind == "O" and not (array.size and isinstance(array.flat[0], str | bytes)):
        return array.astype(keras.config.floatx())
    if array.dtype.kind == "f":
        return array.astype(keras.config.floatx(), copy=False)
    return array.astype(object) if array.dtype.kind in "US" else array


def spec_of(leaf: Any) -> tf.TypeSpec:
    """Returns the type of a tensor, array or spec, with any number of rows."""
    if isinstance(leaf, np.ndarray):
        return tf.TensorSpec([None, *leaf.shape[1:]], tf.string if leaf.dtype.kind == "O" else leaf.dtype)
    spec = leaf if isinstance(leaf, tf.TypeSpec) else tf.type_spec_from_value(leaf)
    shape = None if spec.shape.rank is None else [None, *spec.shape[1:]]
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    return type(spec)(shape, spec.dtype)


@row_count.register(tf.RaggedTensor)
@row_count.register(tf.SparseTensor)
def _composite_row_count(leaf: Any) -> int:
    return int(leaf.shape[0] if leaf.shape[0] is not None else tf.shape(leaf)[0])


@components.register(tf.RaggedTensor)
@components.register(tf.SparseTensor)
def _composite_components(leaf: Any) -> list[Any]:
    return list(tf.nest.flatten(leaf, expand_composites=True))


@slice_rows.register(tf.SparseTensor)
def _slice_sparse(leaf: tf.SparseTensor, rows: range) -> tf.SparseTensor:
    rest = leaf.dense_shape.numpy()[1:]
    return tf.sparse.slice(leaf, [rows.start, *(0 * rest)], [len(rows), *rest])


@gather.register(tf.SparseTensor)
def _gather_sparse(leaf: tf.SparseTensor, indexes: Any) -> tf.SparseTensor:
    return tf.sparse.concat(0, [_slice_sparse(leaf, range(row, row + 1)) for row in indexes])


@gather.register(tf.RaggedTensor)
def _gather_ragged(leaf: tf.RaggedTensor, indexes: Any) -> tf.RaggedTensor:
    return tf.gather(leaf, indexes)
