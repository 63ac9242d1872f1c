"""Operations on the arrays of a batch, which are kept in a flat list without their nesting.

The defaults suit NumPy's arrays and whatever behaves like them. A back end registers other implementations of the
`singledispatch` functions for those of its tensors that do not, such as sparse ones.
"""

import zlib
from collections.abc import Iterator, Sequence
from functools import singledispatch
from typing import Any

import numpy as np

from virtualflow.core.errors import FatalError

Leaves = list[Any]
"""The arrays or tensors of some rows, without their nesting."""


@singledispatch
def row_count(leaf: Any) -> int:
    return int(leaf.shape[0])


@singledispatch
def slice_rows(leaf: Any, rows: range) -> Any:
    return leaf[rows.start : rows.stop]


@singledispatch
def gather(leaf: Any, indexes: Any) -> Any:
    """Returns the rows at these indexes, in their order."""
    if isinstance(leaf, np.ndarray) or hasattr(leaf, "tocsr"):
        return leaf[indexes]
    rising, places = np.unique(indexes, return_inverse=True)  # HDF5 reads only rising indexes.
    return np.asarray(leaf[rising])[places]


@singledispatch
def components(leaf: Any) -> list[Any]:
    """Returns the dense arrays of which a leaf consists, or values that NumPy can convert to them."""
    return [leaf]


def dense_arrays(leaves: Sequence[Any]) -> Iterator[np.ndarray]:
    return (np.asarray(part) for leaf in leaves for part in components(leaf))


def rows_of(leaves: Leaves) -> int:
    """Returns how many rows the leaves have, or raises `FatalError` if they do not agree."""
    if any(len(leaf.shape) == 0 for leaf in leaves):
        raise FatalError("The data holds a scalar where a batch is expected. Batch a dataset with .batch(batch_size).")
    sizes = list(map(row_count, leaves))
    if len(set(sizes)) != 1:
        raise FatalError(f"The data's arrays have {sizes} rows. Give inputs, targets and weights one row an example.")
    return sizes[0]


def cut(leaves: Leaves, rows: range) -> Leaves:
    return [slice_rows(leaf, rows) for leaf in leaves]


def checksum(leaves: Sequence[Any]) -> int:
    """Returns a CRC-32 of the values, which is short enough for workers to compare at every step."""
    value = 0
    for array in map(np.ascontiguousarray, dense_arrays(leaves)):
        data = repr(array.tolist()).encode() if array.dtype.kind == "O" else array.reshape(-1).view(np.uint8).data
        value = zlib.crc32(data, value)
    return value
