"""What every source of data gives a step."""

import zlib
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import keras
import numpy as np
import tensorflow as tf

from virtualflow.core.codec import Tree
from virtualflow.core.errors import FatalError
from virtualflow.core.mapping.mapping import node_examples

Leaves = list[Any]
"""The arrays or tensors of some rows, without their nesting."""

Moment = Literal["tick", "copy", "end"]
"""When a position is saved: in passing, which must be cheap; with the training state; or as a call ends."""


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
        remaining = iter(leaves)
        flat = [next(remaining) if present else None for present in keras.tree.flatten(self.nesting)]
        return keras.tree.pack_sequence_as(self.nesting, flat)


@dataclass(frozen=True)
class Batch:
    rows: int
    node: Callable[[int], Leaves]
    checksum: Callable[[], int]
    """Equal on workers whose data agree."""
    indexes: np.ndarray | None = None
    """Of its rows in the data, if they have any."""

    @classmethod
    def whole(cls, leaves: Leaves, virtual_nodes: int) -> "Batch":
        rows = rows_of(leaves)
        return cls(rows, lambda node: cut(leaves, node_examples(rows, virtual_nodes, node)), lambda: checksum(leaves))


class Past(Protocol):
    """What a source remembers of the batches before the present one, and how that reaches another worker.

    A mark has `obstacle`, which names what cannot be saved, if anything. With `turn`, it takes a source to that turn's
    start, or with `index` as well to that very batch, and then `start` may be a mark of the first kind. Marks
    sort by `order` into the order in which to apply them.
    """

    needs_first_turn: bool
    """Whether a mark counts on the first turn having been read, as a cache does."""
    shared: Set[int]
    """Meets that of another source, if reading one changes the other."""
    expect_passes: Callable[[int], None]
    """Is told how often training will start the data, and refuses what would make those passes wrongly alike."""

    def mark(self, moment: Moment) -> Tree: ...

    def go_to(self, mark: Tree) -> bool:
        """Returns False, having changed nothing, if the mark does not fit the data."""


class Source(Protocol):
    """Batches, found by the turn (how often the data has been started before) and the index within it."""

    layout: Layout
    batches: int | None
    """In one turn, if that is known and finite."""
    endless: bool
    batch_size: int
    size: str
    """For the fingerprint."""
    checksums: dict[str, str]
    """For the fingerprint too: of its values, by the name of the part. Empty if the job does not compare them."""
    past: Past | None
    """None if a batch depends only on its turn and index."""

    def sample(self, rows: int) -> Leaves:
        """At most that many rows, the same on every worker, for checks and trial steps."""

    def read(self, turn: int, index: int, nodes: range) -> Batch:
        """Returns a batch, of which `nodes` are read ahead and others on demand, and starts to prefetch the next."""

    def ends_after(self, index: int) -> bool:
        """Whether the batch just read is its turn's last. Waits for the prefetch, so no callback overlaps it."""

    def close(self) -> None: ...


def leaves_of(nested: Any) -> Leaves:
    return [leaf for leaf in keras.tree.flatten(nested) if leaf is not None]


def is_composite(leaf: Any) -> bool:
    return isinstance(leaf, tf.RaggedTensor | tf.SparseTensor)


def rows_of(leaves: Leaves) -> int:
    if any(len(leaf.shape) == 0 for leaf in leaves):
        raise FatalError("The data holds a scalar where a batch is expected. Batch a dataset with .batch(batch_size).")
    sizes = [int(leaf.shape[0] if leaf.shape[0] is not None else tf.shape(leaf)[0]) for leaf in leaves]
    if len(set(sizes)) != 1:
        raise FatalError(f"The data's arrays have {sizes} rows. Give inputs, targets and weights one row an example.")
    return sizes[0]


def cut(leaves: Leaves, rows: range) -> Leaves:
    def cut_sparse(leaf: tf.SparseTensor) -> tf.SparseTensor:
        rest = leaf.dense_shape.numpy()[1:]
        return tf.sparse.slice(leaf, [rows.start, *(0 * rest)], [len(rows), *rest])

    return [cut_sparse(leaf) if isinstance(leaf, tf.SparseTensor) else leaf[rows.start : rows.stop] for leaf in leaves]


def joined(parts: Sequence[Leaves]) -> Leaves:
    """The rows of several nodes, one after the other."""

    def join(*leaves: Any) -> Any:
        if isinstance(leaves[0], tf.SparseTensor):
            return tf.sparse.concat(0, list(leaves))
        return np.concatenate(leaves) if isinstance(leaves[0], np.ndarray) else tf.concat(leaves, 0)

    return list(map(join, *parts))


def gather(leaf: Any, indexes: Any) -> Any:
    if isinstance(leaf, tf.RaggedTensor):
        return tf.gather(leaf, indexes)
    if isinstance(leaf, tf.SparseTensor):
        rest = leaf.dense_shape.numpy()[1:]
        return tf.sparse.concat(0, [tf.sparse.slice(leaf, [row, *(0 * rest)], [1, *rest]) for row in indexes])
    if isinstance(leaf, np.ndarray) or hasattr(leaf, "tocsr"):
        return leaf[indexes]
    rising, places = np.unique(indexes, return_inverse=True)  # HDF5 reads only rising indexes.
    return np.asarray(leaf[rising])[places]


def standard(leaf: Any) -> Any:
    """An array of the type that Keras would feed the model."""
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
    """The type of a tensor, array or spec, with any number of rows."""
    if isinstance(leaf, np.ndarray):
        return tf.TensorSpec([None, *leaf.shape[1:]], tf.string if leaf.dtype.kind == "O" else leaf.dtype)
    spec = leaf if isinstance(leaf, tf.TypeSpec) else tf.type_spec_from_value(leaf)
    shape = None if spec.shape.rank is None else [None, *spec.shape[1:]]
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    return type(spec)(shape, spec.dtype)


def checksum(leaves: Sequence[Any]) -> int:
    value = 0
    for leaf in tf.nest.flatten(list(leaves), expand_composites=True):
        array = np.ascontiguousarray(leaf)
        data = repr(array.tolist()).encode() if array.dtype.kind == "O" else array.reshape(-1).view(np.uint8).data
        value = zlib.crc32(data, value)
    return value
