"""A worker's own copy of `vf.output_dir()`, in which each file has a version.

Changes count only while the worker is the folder's author, as the chief is. Of two copies of a file, the one with the
higher version holds, so copies can be merged in any order.
"""

import contextlib
import io
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import xxhash

from virtualflow.core import codec
from virtualflow_api.atomic_file import is_partial, partial_path

PIECE_BYTES = 8 << 20
SETTLED_NANOSECONDS = 30_000_000
"""A file's time is coarse, so a file younger than this may change again with no sign, and is read again."""
REMOVED = ""
FOLDER = "folder"


class FileVersion(NamedTuple):
    """One state of a file or folder. Versions compare by their `number` first."""

    number: int
    size: int
    checksum: str
    """The checksum of the file's contents, or else `REMOVED` or `FOLDER`."""
    grown_from: str = ""
    """The checksum of the version before, if this one only adds to its end."""

    @property
    def is_file(self) -> bool:
        return self.checksum not in (REMOVED, FOLDER)


Signature = tuple[int, ...]
"""A file's time, size and inode, of which one changes when it is written. A folder's signature is empty."""


class OutputCopy:
    """Tracks the versions of a folder's files. Any thread may read it, but only the script's thread takes files."""

    def __init__(self, make_folder: Callable[[], Path], membership: Callable[[], int], is_shared: bool = False) -> None:
        """Versions rise with the membership's number, so a new chief's outrank what a lost chief left half done."""
        self.is_shared = is_shared
        """Whether this is the stored folder itself, on a volume. Then every change counts, and nothing is passed on."""
        self.failures: dict[str, OSError] = {}
        """The errors of files that are there but cannot be read."""
        self.missing: dict[str, OSError] = {}
        """The errors of files that another worker has and that could not be written here."""
        self.overwritten: set[str] = set()
        """The names of files of which this copy has had other contents before."""
        self._make_folder, self._membership = make_folder, membership
        self._path: Path | None = None
        self._is_author, self._may_have_changed = is_shared, False
        self._files: dict[str, FileVersion] = {}
        self._signatures: dict[str, Signature] = {}
        self._unsettled: set[str] = set()
        self._highest = 0
        self._checksum: str | None = ""
        self._lock = threading.RLock()

    @property
    def path(self) -> Path:
        """The folder's path. The folder is made at its first use."""
        self._path = self._path or self._make_folder()
        return self._path

    def set_author(self, is_author: bool) -> None:
        """Says whether the script's changes count from now on."""
        if self.is_shared:
            return
        if self._is_author and not is_author:
            self.versions(look_again=True)
        self._may_have_changed |= is_author != self._is_author
        self._is_author = is_author

    def touch(self) -> None:
        """Notes that the script has had a chance to write. The folder is read only once someone asks."""
        self._may_have_changed = True

    def versions(self, look_again: bool = False) -> dict[str, FileVersion]:
        """Returns each file's version. The folder is read after a `touch`, or with `look_again`."""
        with self._lock:
            self._scan(look_again)
            return dict(self._files)

    def checksum(self) -> str:
        """Returns a text that is equal for copies with the same versions, and empty for a copy with no files."""
        with self._lock:
            self._scan()
            if self._checksum is None:
                self._checksum = codec.checksum(sorted(self._files.items())) if self._files else ""
            return self._checksum

    def read(self, name: str, start: int, size: int) -> bytes:
        """Returns what the file holds now, which may be nothing."""
        with contextlib.suppress(OSError):
            if name in self._files:
                with (self.path / name).open("rb") as file:
                    file.seek(start)
                    return file.read(size)
        return b""

    def newer_in(self, versions: dict[str, FileVersion]) -> list[tuple[str, FileVersion]]:
        """Returns those of `versions` that are newer than this copy's, in the order in which to take them.

        Removals come first, the innermost before its folder, since a file may take a folder's place.
        """
        own = self.versions()
        newer = sorted(item for item in versions.items() if item[0] not in own or own[item[0]] < item[1])
        return [
            *(item for item in reversed(newer) if not item[1].checksum),
            *(item for item in newer if item[1].checksum),
        ]

    def take(self, name: str, version: FileVersion, pieces: Callable[[int], Iterable[bytes]]) -> bool:
        """Brings a file to this version. `pieces` yields the version's bytes from an offset on.

        If those are not the version's bytes, it changes nothing and returns False. Errors of `pieces` pass through.
        """
        path = self.path / name
        own = describe(path)[1] if version.is_file and path.is_file() else None
        if not version.is_file or own == version.checksum:
            return self._place(name, version, None)
        start = path.stat().st_size if own == version.grown_from else 0
        with self._incoming(pieces(start)) as incoming:
            if _checksum_of(*[path] * bool(start), incoming) != version.checksum:
                return False
            return self._place(name, version, incoming, appends=bool(start))

    def take_whole(self, name: str, number: int, pieces: Iterable[bytes]) -> None:
        """Takes a file whose checksum is not known beforehand, and gives it this version number."""
        with self._incoming(pieces) as incoming:
            self._place(name, FileVersion(number, *describe(incoming)[:2]), incoming)

    def adopt(self, name: str, version: FileVersion) -> None:
        """Notes the version of a file that another worker has put into this very folder."""
        with self._lock:
            self._note(name, version, _signature(self.path / name))

    @contextlib.contextmanager
    def _incoming(self, pieces: Iterable[bytes]) -> Iterator[Path]:
        with partial_path(self.path / "incoming") as path:
            with path.open("wb") as file:
                file.writelines(pieces)
            yield path

    def _place(self, name: str, version: FileVersion, incoming: Path | None, appends: bool = False) -> bool:
        path = self.path / name
        with self._lock:
            is_other_kind = path.is_file() if version.checksum == FOLDER else path.is_dir()
            if version.checksum == REMOVED or is_other_kind:
                with contextlib.suppress(OSError):  # A folder stays while this worker has other files in it.
                    path.rmdir() if path.is_dir() and not path.is_symlink() else path.unlink()
            elif incoming and path.is_symlink():
                path.unlink()
            if version.checksum == FOLDER:
                path.mkdir(parents=True, exist_ok=True)
            elif incoming and path.exists():
                # The file is changed in place, since the script may hold it open to write once it is the chief.
                with incoming.open("rb") as source, path.open("ab" if appends else "wb") as target:
                    shutil.copyfileobj(source, target, PIECE_BYTES)
            elif incoming:
                path.parent.mkdir(parents=True, exist_ok=True)
                incoming.rename(path)
            self.adopt(name, version)
        return True

    def _scan(self, look_again: bool = False) -> None:
        if not (self._path and (self._may_have_changed or look_again)):
            return
        self._may_have_changed, found = False, dict(_signatures(self._path))
        for name in sorted(found.keys() | self._signatures.keys()):
            is_touched = found.get(name) != self._signatures.get(name)
            if (is_touched or name in self._unsettled) and (self._is_author or name in self._files):
                self._read_again(name, found.get(name), is_touched)
        self.failures = {name: error for name, error in self.failures.items() if name in found}

    def _read_again(self, name: str, signature: Signature | None, is_touched: bool) -> None:
        old = self._files.get(name, FileVersion(0, 0, REMOVED))
        size, checksum, start = 0, REMOVED if signature is None else FOLDER, ""
        try:
            if signature:
                size, checksum, start = describe(self.path / name, old.size)
        except FileNotFoundError:
            return
        except OSError as error:
            self.failures[name] = error
            return
        if checksum == old.checksum and not (is_touched and self._is_author):
            self._note(name, old, signature)
        elif self._is_author:
            number = max(self._highest + 1, self._membership() << 32)
            self._note(name, FileVersion(number, size, checksum, start if start == old.checksum else ""), signature)
        else:  # The next worker to speak to this one brings the right file back.
            del self._files[name]
            self._signatures.pop(name, None)
            self._checksum = None

    def _note(self, name: str, version: FileVersion, signature: Signature | None) -> None:
        if self._files.get(name, version).checksum != version.checksum:
            self.overwritten.add(name)
        if self._files.get(name) != version:
            self._files[name], self._checksum = version, None
        self._highest = max(self._highest, version.number)
        self.failures.pop(name, None)
        self.missing.pop(name, None)
        self._signatures.pop(name, None)
        if signature is not None:
            self._signatures[name] = signature
        is_young = signature and time.time_ns() - signature[0] < SETTLED_NANOSECONDS
        (self._unsettled.add if is_young else self._unsettled.discard)(name)


def describe(path: Path, first: int = 0) -> tuple[int, str, str]:
    """Returns a file's size, its checksum, and the checksum of its `first` bytes."""
    with path.open("rb") as file:
        digest = xxhash.xxh3_128()
        for piece in pieces_of(file, first):
            digest.update(piece)
        start = digest.hexdigest()
        for piece in pieces_of(file):
            digest.update(piece)
        return file.tell(), digest.hexdigest(), start


def pieces_of(file: IO[bytes] | io.BufferedIOBase, most: int = 1 << 62) -> Iterator[bytes]:
    """Yields up to `most` bytes of the file, a megabyte at a time."""
    while most and (piece := file.read(min(most, 1 << 20))):
        most -= len(piece)
        yield piece


def _checksum_of(*paths: Path) -> str:
    digest = xxhash.xxh3_128()
    for path in paths:
        with path.open("rb") as file:
            for piece in pieces_of(file):
                digest.update(piece)
    return digest.hexdigest()


def _signature(path: Path) -> Signature | None:
    try:
        stat = path.stat()
    except OSError:
        return None
    if path.is_dir():
        return None if path.is_symlink() else ()
    return (stat.st_mtime_ns, stat.st_size, stat.st_ino) if path.is_file() else None


def _signatures(top: Path) -> Iterator[tuple[str, Signature]]:
    for parent, folders, files in os.walk(top):
        for path in (Path(parent, name) for name in (*folders, *files) if not is_partial(name)):
            if (signature := _signature(path)) is not None:
                yield path.relative_to(top).as_posix(), signature
