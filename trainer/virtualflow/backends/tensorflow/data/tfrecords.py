"""Reads TFRecord files as a sequence of records."""

import glob
import io
import os
import shutil
import struct
import tempfile
import weakref
import zlib
from array import array
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import fsspec
import google_crc32c
import numpy as np

from virtualflow.core import folders
from virtualflow.core.errors import FatalError

# A record is its length, the length's checksum, the data, and the data's checksum.
_LENGTH = struct.Struct("<Q")
_CHECKSUM = struct.Struct("<I")
_HEADER_BYTES = _LENGTH.size + _CHECKSUM.size
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_FILES_AT_ONCE = 8

Path = str | os.PathLike[str]


def _checked(data: bytes) -> bytes | None:
    """Returns the bytes before the checksum at the end, or None if that is wrong.

    The format's checksum is a CRC-32C that is rotated and has a constant added.
    """
    crc = google_crc32c.value(body := data[: -_CHECKSUM.size])
    masked = ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
    return body if data[-_CHECKSUM.size :] == _CHECKSUM.pack(masked) else None


def _unpack(source: io.BufferedIOBase, target: io.BufferedIOBase) -> None:
    stream = zlib.decompressobj(_GZIP_OR_ZLIB)
    while data := stream.unused_data or source.read(1 << 16):
        if stream.eof:  # Files that were joined with `cat` hold several streams.
            stream = zlib.decompressobj(_GZIP_OR_ZLIB)
        target.write(stream.decompress(data))
    if not stream.eof:
        raise zlib.error("it is cut short")


class _File:
    """One TFRecord file. If it is compressed or remote, it is read from a plain copy in the worker's scratch folder."""

    def __init__(self, name: str) -> None:
        self._name = self._path = name
        with fsspec.open(name) if "://" in name else open(name, "rb") as source:
            self._is_packed = bool(header := source.read(_HEADER_BYTES)) and _checked(header) is None
            if self._is_packed or "://" in name:
                source.seek(0)
                self._copy(source)
        self._offsets = self._index()

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def read(self, row: int) -> bytes:
        start, stop = self._offsets[row : row + 2]
        with open(self._path, "rb", buffering=0) as file:
            record = _checked(os.pread(file.fileno(), stop - start - _HEADER_BYTES, start + _HEADER_BYTES))
        if record is None:
            raise self._damage(start, "does not match its checksum")
        return record

    def _copy(self, source: io.BufferedIOBase) -> None:
        descriptor, self._path = tempfile.mkstemp(".tfrecord", dir=folders.scratch_dir())
        weakref.finalize(self, _remove, self._path, os.getpid())
        with open(descriptor, "wb") as target:
            try:
                _unpack(source, target) if self._is_packed else shutil.copyfileobj(source, target)
            except zlib.error as error:
                self._is_packed = bool(target.tell())
                raise self._damage(target.tell(), f"is not a TFRecord, plain or compressed ({error})") from None

    def _index(self) -> "array[int]":
        """Returns the offset at which each record starts, and at which the last one ends."""
        offsets, size = array("q", [0]), os.path.getsize(self._path)
        with open(self._path, "rb") as file:
            while (start := offsets[-1]) < size:
                file.seek(start)
                if len(header := file.read(_HEADER_BYTES)) < _HEADER_BYTES:
                    raise self._damage(start, "is cut short")
                if (length := _checked(header)) is None:
                    raise self._damage(start, "has a length that does not match its checksum")
                if (stop := start + _HEADER_BYTES + _LENGTH.unpack(length)[0] + _CHECKSUM.size) > size:
                    raise self._damage(start, "is cut short")
                offsets.append(stop)
        return offsets

    def _damage(self, offset: int, fault: str) -> FatalError:
        where = f"offset {offset} of {self._name}{', unpacked,' if self._is_packed else ''}"
        return FatalError(f"The record at {where} {fault}. Restore the file, or leave it out.", "DataDamaged")


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner and os.path.exists(path):  # A forked child must leave it.
        os.remove(path)


def _matches(pattern: str) -> list[str]:
    if "://" not in pattern:
        return glob.glob(pattern)
    system, path = fsspec.core.url_to_fs(pattern)
    return [system.unstrip_protocol(name) for name in system.glob(path)]


class TFRecords:
    """The records of TFRecord files, as bytes, by index. Parse them in a `vf.Examples` transform.

    `files` is a glob pattern or some paths, local or as URLs, and plain or compressed with gzip or zlib. They are taken
    in sorted order, and indexed once from their headers. Each record's checksum is verified when it is read.
    """

    def __init__(self, files: Path | Iterable[Path]) -> None:
        paths = _matches(os.fspath(files)) if isinstance(files, str | os.PathLike) else files
        with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
            self._files = list(pool.map(_File, sorted(os.fspath(path) for path in paths)))
        if not self._files:
            raise FatalError(f"No TFRecord file matches {files}. Check the path, and that workers can reach it.")
        self._starts = np.cumsum([0, *map(len, self._files)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> bytes:
        index = range(len(self))[index]
        shard = int(np.searchsorted(self._starts, index, "right")) - 1
        return self._files[shard].read(index - int(self._starts[shard]))
