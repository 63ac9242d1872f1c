"""Checksums of the data's values, by which a job notices that it is resumed on other data. Large data is sampled."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import xxhash

from virtualflow.core.data.leaves import Leaves, cut, dense_arrays, gather
from virtualflow.core.data.table import Table, evenly_spaced
from virtualflow.core.streams import Stream

WHOLE_BYTES = 1 << 28
"""An array up to this size is read whole. So labels usually are, even where the inputs are too large."""
SAMPLED_ROWS = 1024
SAMPLED_FILES = 256
_SAMPLED_EXAMPLES = 256
_SAMPLED_EXAMPLE_BYTES = 1 << 24
_CHUNK_BYTES = 1 << 22
_STRING_BYTES = 1 << 10
"""Python takes about as long over one string as the hash does over this many bytes."""
_started = time.time()


def _note_start() -> None:
    """A worker that is forked from a warm process starts long after its imports."""
    global _started
    _started = time.time()


os.register_at_fork(after_in_child=_note_start)


def _dense_parts(leaves: Leaves) -> Iterator[np.ndarray]:
    return map(np.ascontiguousarray, dense_arrays(leaves))


def _without_folder(value: Any) -> Any:
    """Strips the folder from a path, because each worker may keep the same files in a folder of its own."""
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


def _size_of(leaves: Leaves) -> int:
    """Returns what a checksum of these leaves costs, in bytes."""
    return sum(part.size * _STRING_BYTES if part.dtype.hasobject else part.nbytes for part in _dense_parts(leaves))


def checksum_of_array(array: Any, rows: range, convert: Callable[[Any], Any] = np.asarray) -> str:
    """Returns a checksum of these rows, or of evenly spaced ones among them if they are too large.

    `convert` turns some rows into what the model would be given.
    """

    def spaced(count: int) -> Leaves:
        return [convert(gather(array, evenly_spaced(len(rows), count) + rows.start))]

    row_bytes = max(1, _size_of(spaced(8)) // min(8, len(rows)))
    if row_bytes * len(rows) > WHOLE_BYTES:
        return checksum_of_leaves(spaced(min(SAMPLED_ROWS, max(1, WHOLE_BYTES // row_bytes))))
    step = max(1, _CHUNK_BYTES // row_bytes)
    chunks = (cut([array], rows[start : start + step]) for start in range(0, len(rows), step))
    return xxhash.xxh3_64_hexdigest("".join(checksum_of_leaves([convert(chunk)]) for [chunk] in chunks).encode())


def checksums_of_sample(table: Table) -> list[str]:
    """Returns a checksum of each leaf for a sample of the examples, or none if they differ at each reading.

    It serves as `Table.checksums` where an example may take long to read.
    """
    first, again = (table.take(np.zeros(1, np.int64), Stream(())) for _ in range(2))
    if checksum_of_leaves(first) != checksum_of_leaves(again):
        return []
    count = min(_SAMPLED_EXAMPLES, 1 + _SAMPLED_EXAMPLE_BYTES // max(1, _size_of(first)))
    return [checksum_of_leaves([leaf]) for leaf in table.take(evenly_spaced(len(table), count), Stream(()))]


def checksum_of_files(names: Iterable[bytes]) -> str | None:
    """Returns a checksum of the local files among these names, in whichever order they are given.

    Of many files or large ones it reads a sample. It returns None if there are none, or if the script may have written
    one, because the script need not write the same bytes each time.
    """
    ordered = sorted(set(names), key=lambda name: (os.path.basename(name), name))
    paths = list(filter(os.path.isfile, (ordered[index] for index in evenly_spaced(len(ordered), SAMPLED_FILES))))
    if not paths or max(map(os.path.getmtime, paths)) > _started:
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
