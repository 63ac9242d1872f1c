"""Checksums of the data's values, by which a job notices that it is resumed on other data. Large data is sampled."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
import xxhash

from virtualflow.data.indexed import evenly_spaced
from virtualflow.step.batch import Leaves, cut, gather, standard

WHOLE_BYTES = 1 << 28
"""An array up to this size is read whole. So labels usually are, even where the inputs are too large."""
SAMPLED_ROWS = 1024
_CHUNK_BYTES = 1 << 22
_STRING_BYTES = 1 << 10
"""Python takes about as long over one string as the hash does over this many bytes."""


def _dense_parts(leaves: Leaves) -> Iterator[np.ndarray]:
    return map(np.ascontiguousarray, tf.nest.flatten(list(leaves), expand_composites=True))


def _without_folder(value: Any) -> Any:
    """Each worker may keep the same files in a folder of its own."""
    text = value.encode(errors="backslashreplace") if isinstance(value, str) else value
    return text.rpartition(b"/")[2] if isinstance(text, bytes) and text.startswith(b"/") else text


def checksum_of_leaves(leaves: Leaves) -> str:
    digest = xxhash.xxh3_64()
    for array in _dense_parts(leaves):
        if array.dtype.hasobject:
            digest.update(repr(list(map(_without_folder, array.flat))).encode())
        else:
            digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def size_of(leaves: Leaves) -> int:
    """Returns the cost of their checksum, in bytes."""
    return sum(part.size * _STRING_BYTES if part.dtype.hasobject else part.nbytes for part in _dense_parts(leaves))


def checksum_of_array(array: Any, rows: range) -> str:
    """Covers these rows of anything that `Arrays` can read: all of them, or evenly spaced ones if that is too much."""

    def spaced(count: int) -> Leaves:
        return [standard(gather(array, evenly_spaced(len(rows), count) + rows.start))]

    row_bytes = max(1, size_of(spaced(8)) // min(8, len(rows)))
    if row_bytes * len(rows) > WHOLE_BYTES:
        return checksum_of_leaves(spaced(min(SAMPLED_ROWS, max(1, WHOLE_BYTES // row_bytes))))
    step = max(1, _CHUNK_BYTES // row_bytes)
    chunks = (cut([array], rows[start : start + step]) for start in range(0, len(rows), step))
    return xxhash.xxh3_64_hexdigest("".join(checksum_of_leaves([standard(chunk)]) for [chunk] in chunks).encode())
