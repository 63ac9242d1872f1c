"""Checksums of the data's values, by which a job notices that it is resumed on other data. Large data is sampled."""

import os
import time
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
import xxhash

from virtualflow.backends.tensorflow.data.indexed import evenly_spaced
from virtualflow.backends.tensorflow.step.batch import Leaves, cut, gather, standard

WHOLE_BYTES = 1 << 28
"""An array up to this size is read whole. So labels usually are, even where the inputs are too large."""
SAMPLED_ROWS = 1024
SAMPLED_FILES = 256
_IMPORTED = time.time()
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


def checksum_of_files(names: Iterable[bytes]) -> str | None:
    """Covers the local files among these names, in any order: whole, or a sample of the files and of their bytes.

    Returns None if there are none, or if the script may have written one, since it need not repeat their bytes.
    """
    ordered = sorted(set(names), key=lambda name: (os.path.basename(name), name))
    paths = list(filter(os.path.isfile, (ordered[index] for index in evenly_spaced(len(ordered), SAMPLED_FILES))))
    if not paths or max(map(os.path.getmtime, paths)) > _IMPORTED:
        return None
    digest, share = xxhash.xxh3_64(), WHOLE_BYTES // len(paths)
    for path in paths:
        size = os.path.getsize(path)
        digest.update(str(size).encode())
        with open(path, "rb") as file:
            for piece in range(16):
                file.seek(piece * size // 16)
                digest.update(file.read(min(size, share) // 16 + 1))
    return digest.hexdigest()
