"""A folder on a volume or at an fsspec URL, whose files appear whole or not at all."""

import contextlib
import io
import os
import posixpath
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import fsspec

from virtualflow.core.storage.direct_io import DirectFile
from virtualflow.core.storage.object_stores import S3_SCHEMES, Unfinished, options_for, unfinished_uploads
from virtualflow_api.atomic_file import atomic_write, is_partial

_STAMP_FIELDS = ("ETag", "generation", "etag", "mtime", "created")
"""These fields change with each write on S3, GCS, Azure, a volume and fsspec's memory, in that order."""


class Folder:
    """A folder that need not exist yet. `folder / name` is a folder inside it."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self.local = Path(self.url.removeprefix("file://")) if "://" not in url or url.startswith("file://") else None
        """The folder's path if it is on a disk or volume, and otherwise None."""
        if self.local:
            self._system, self._path = fsspec.filesystem("file"), str(self.local.absolute())
        else:
            self._system, self._path = fsspec.core.url_to_fs(self.url, use_listings_cache=False, **options_for(url))

    def __truediv__(self, name: str) -> "Folder":
        return Folder(f"{self.url}/{name}")

    def names(self) -> list[str]:
        """Returns the names of the folder's own entries, sorted."""
        try:
            if self.local:
                return sorted(os.listdir(self._path))
            return sorted(posixpath.basename(path.rstrip("/")) for path in self._system.ls(self._path, detail=False))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def files(self) -> list[str]:
        """Returns the relative path of every whole file below the folder."""
        return sorted(self.stamps())

    def stamps(self) -> dict[str, str]:
        """Returns every whole file below the folder with its stamp, a text that changes when the file is written."""
        found = self._system.find(self._path, detail=True).items()
        stamps = {posixpath.relpath(path, self._path): _stamp(info) for path, info in found if not path.endswith("/")}
        return {name: stamp for name, stamp in sorted(stamps.items()) if is_below(name) and not is_partial(name)}

    def stamp(self, name: str) -> str | None:
        """Returns one file's stamp, or None if there is no such file."""
        try:
            return _stamp(self._system.info(f"{self._path}/{name}"))
        except FileNotFoundError:
            return None

    def unfinished(self) -> Iterator[Unfinished]:
        """Yields the writes anywhere below the folder that have begun and not ended."""
        if self.url.startswith(S3_SCHEMES):
            yield from unfinished_uploads(self._system, self._path)
        for path in self.local.rglob("*") if self.local else ():
            with contextlib.suppress(FileNotFoundError):
                if is_partial(path.name):
                    yield Unfinished(path.name.removeprefix("."), path.stat().st_mtime, path.unlink)

    def open(self, name: str) -> io.BufferedIOBase:
        file: io.BufferedIOBase = self._system.open(f"{self._path}/{name}", "rb")
        return file

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._system.rm_file(f"{self._path}/{name}")

    def rename(self, name: str, to: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._system.mv(f"{self._path}/{name}", f"{self._path}/{to}")

    def create(self, name: str) -> contextlib.AbstractContextManager[io.BufferedIOBase]:
        """Opens a file for writing. It appears when the block ends, and not at all if the block raises."""
        return _create_local(self.local / name) if self.local else self._create_remote(f"{self._path}/{name}")

    @contextlib.contextmanager
    def _create_remote(self, path: str) -> Iterator[io.BufferedIOBase]:
        # Closing a file would commit it even after an error.
        file = self._system.open(path, "wb", autocommit=False)
        try:
            yield file
            file.close()
            file.commit()
        except BaseException:
            with contextlib.suppress(Exception):
                file.discard()
            with contextlib.suppress(AttributeError):
                file.closed = True  # Otherwise the garbage collector closes it, and on Azure that commits it.
            raise


def copy_file(source: Folder, target: Folder, name: str) -> bool:
    """Copies a file, and returns False if the source has just gone or is a link that leads to no file."""
    try:
        reader = source.open(name)
    except (FileNotFoundError, IsADirectoryError):
        return False
    with reader, target.create(name) as writer:
        shutil.copyfileobj(reader, writer, 1 << 22)
    return True


def fetch_missing(source: Folder, target: Path) -> None:
    """Copies those files of `source` that `target` does not have."""
    for name in source.files():
        if not (target / name).exists():
            copy_file(source, Folder(str(target)), name)


def is_below(name: str) -> bool:
    """Tells whether a name stays inside its folder. A bucket may hold names such as `../file`."""
    return not {"", ".", ".."} & set(name.split("/"))


def _stamp(info: dict[str, Any]) -> str:
    mark = next((info[field] for field in _STAMP_FIELDS if info.get(field)), "")
    return f"{info['size']} {str(mark).strip(chr(34))}"


@contextlib.contextmanager
def _create_local(path: Path) -> Iterator[io.BufferedIOBase]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path, durable=True) as whole:
        yield (file := DirectFile(cast(io.FileIO, whole.raw)))
        file.flush()
