"""What virtual nodes add up: dense vectors, followed by any sparse `Rows`.

The vectors hold float32, float64, int32 or int64. The first is float32, and holds the loss.
"""

from typing import NamedTuple

import numpy as np

from virtualflow.core.backend import Tensor, Tensors
from virtualflow.core.codec import Tree
from virtualflow.core.task import Summands


class Rows(NamedTuple):
    """The rows of a large table that are not zero, each once, such as an embedding's gradient."""

    indexes: Tensor
    values: Tensor


class RepeatedRows(Rows):
    """`Rows` that may come more than once, in the order of the virtual nodes. They are added up at the update.

    Only a kernel can tell how many rows are distinct, and on a GPU the host would wait for it at every addition.
    """


def add(tensors: Tensors, left: Tensor | Rows, right: Tensor | Rows) -> Tensor | Rows:
    """Adds two vectors, or two `Rows`. Every level of the tree adds in this way."""
    if not isinstance(left, Rows):
        return tensors.add(left, right)
    indexes, values = map(tensors.join, zip(left, right, strict=True))
    if isinstance(left, RepeatedRows):
        return RepeatedRows(indexes, values)
    return Rows(*tensors.merge_rows(indexes, values))


def copy(tensors: Tensors, summands: Summands) -> Summands:
    """Returns the same values in memory of their own, on the device where they are."""
    return [
        type(each)(*(tensors.join([field]) for field in each)) if isinstance(each, Rows) else tensors.join([each])
        for each in summands
    ]


def to_tree(tensors: Tensors, summands: Summands) -> Tree:
    """Returns the summands as arrays in host memory, which the codec can send or make a checksum of."""
    return [
        (type(each).__name__, *map(tensors.to_host, each)) if isinstance(each, Rows) else tensors.to_host(each)
        for each in summands
    ]


def from_tree(tensors: Tensors, tree: Tree) -> Summands:
    """Undoes `to_tree`."""
    kinds = {kind.__name__: kind for kind in (Rows, RepeatedRows)}
    return [
        tensors.from_host(each) if isinstance(each, np.ndarray) else kinds[each[0]](*map(tensors.from_host, each[1:]))
        for each in tree
    ]
