"""`vf.output_dir()`: a folder on this machine whose files outlive the job."""

import contextlib
import os
import shutil
import tempfile
import threading
from pathlib import Path

from virtualflow.checkpoint.folder import Folder
from virtualflow.checkpoint.store import Store


def unstored_output() -> Path:
    path = Path("output").absolute()
    if os.access(path if path.exists() else path.parent, os.W_OK):
        path.mkdir(exist_ok=True)
        return path
    return Path(tempfile.mkdtemp(prefix="virtualflow-output-"))


class Output:
    """On a volume, the stored folder itself. At a URL, a local copy that the chief uploads."""

    def __init__(self, store: Store) -> None:
        self._stored = store.folder / "output"
        self.path = self._stored.local or Path(tempfile.mkdtemp(prefix="virtualflow-output-"))
        self.path.mkdir(parents=True, exist_ok=True)
        self._copy = Folder(str(self.path))
        self._uploaded: dict[str, tuple[int, int]] = {}
        self._lock = threading.Lock()
        self.download()
        # A job that resumes an earlier one carries on from its files, and leaves the originals alone.
        if (origin := store.origin()) and origin.url != store.folder.url:
            fetch_missing(origin / "output", self._copy)

    def download(self) -> None:
        if not self._stored.local:
            with self._lock:
                self._uploaded.update({name: self._version(name) for name in fetch_missing(self._stored, self._copy)})

    def upload(self) -> None:
        """Tries every file, and then raises the first error, with the file's name."""
        if self._stored.local:
            return
        failures: list[tuple[str, Exception]] = []
        with self._lock:
            for name in self._copy.files():
                try:
                    if self._uploaded.get(name) != (version := self._version(name)):
                        _copy_file(self._copy, self._stored, name)
                        self._uploaded[name] = version
                except Exception as error:
                    if (self.path / name).exists():  # Otherwise the script has just removed it.
                        failures.append((name, error))
        if failures:
            name, first = failures[0]
            raise OSError(f"{name} could not be uploaded to {self._stored.url}: {first}") from first

    def _version(self, name: str) -> tuple[int, int]:
        stat = (self.path / name).stat()
        return stat.st_mtime_ns, stat.st_size


def fetch_missing(source: Folder, target: Folder) -> list[str]:
    """Into a folder on this machine."""
    path = target.local
    assert path
    missing = [name for name in source.files() if not name.startswith("../") and not (path / name).exists()]
    for name in missing:
        with contextlib.suppress(FileNotFoundError, IsADirectoryError):  # A link that leads to no file.
            _copy_file(source, target, name)
    return [name for name in missing if (path / name).exists()]


def _copy_file(source: Folder, target: Folder, name: str) -> None:
    with source.open(name) as reader, target.create(name) as writer:
        shutil.copyfileobj(reader, writer, 1 << 22)
