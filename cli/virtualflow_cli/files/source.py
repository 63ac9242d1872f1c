"""Lists and reads a folder's files, and leaves out of each what the reader has already."""

import io
import os
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple, Protocol

import xxhash

from virtualflow.core.storage.folder import Folder

PIECE_BYTES = 1 << 20


class Wanted(NamedTuple):
    """A file to read. If the reader has a copy of it, `size` and `checksum` describe that."""

    name: str
    size: int = 0
    checksum: str = ""


class Contents(NamedTuple):
    """A file's bytes. Use up `pieces` before asking for the next file."""

    name: str
    continues: bool
    """Whether the file starts with the reader's copy, in which case `pieces` has only the rest."""
    pieces: Iterable[bytes]


class Source(Protocol):
    """A folder to copy from. `source / name` is a folder inside it."""

    def __truediv__(self, name: str) -> "Source": ...

    def stamps(self) -> dict[str, str]:
        """Returns each file below the folder with a text that starts with its size, and changes when it is written."""

    def read(self, wanted: list[Wanted]) -> Iterator[Contents]:
        """Yields the files in order, but not those that have gone since they were listed."""

    def checkpoint_steps(self) -> dict[str, int]:
        """Returns the step of each checkpoint in a job's folder, by its name and newest first."""


class FolderSource:
    """A `Source` on a disk or at a URL that this process can read."""

    def __init__(self, url: str) -> None:
        self._folder = Folder(url if "://" in url else os.path.realpath(url))

    def __truediv__(self, name: str) -> "FolderSource":
        return FolderSource(f"{self._folder.url}/{name}")

    def stamps(self) -> dict[str, str]:
        return self._folder.stamps()

    def read(self, wanted: list[Wanted]) -> Iterator[Contents]:
        for name, size, checksum in wanted:
            try:
                file = self._folder.open(name)
            except (FileNotFoundError, IsADirectoryError):  # The latter is a link to a folder.
                continue
            with file:
                if not (continues := bool(checksum) and checksum_of_start(file, size) == checksum):
                    file.seek(0)
                yield Contents(name, continues, _pieces(file))

    def checkpoint_steps(self) -> dict[str, int]:
        from virtualflow_cli.stored_run import StoredRun  # It imports NumPy, which takes memory from a worker's pod.

        return StoredRun(self._folder, None, None).checkpoint_steps()


def checksum_of_start(file: IO[bytes] | io.BufferedIOBase, size: int) -> str:
    """Reads up to `size` bytes, and returns their checksum."""
    digest = xxhash.xxh3_128()
    while piece := file.read(min(size - file.tell(), PIECE_BYTES)):
        digest.update(piece)
    return digest.hexdigest()


def _pieces(file: io.BufferedIOBase) -> Iterator[bytes]:
    while piece := file.read(PIECE_BYTES):
        yield piece
