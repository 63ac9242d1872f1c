"""The files of `ModelCheckpoint` and `CSVLogger`.

Only the chief writes them as training goes. But the chief can change, workers need not share a file system, and every
worker may load the best weights after `fit`. So each callback's latest file is part of the training state, and a worker
that does not find it on its own disk puts it there. So are earlier files for which the chief's disk had no room.
"""

import errno
import io
import math
import os
import shutil
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from virtualflow.backends.tensorflow.internals.keras_callbacks import csv_row, forget_csv_columns, saves_redirected
from virtualflow.backends.tensorflow.internals.keras_saving import is_remote_path
from virtualflow.core import folders, runtime
from virtualflow.core.codec import Tree
from virtualflow.core.storage.outages import is_full
from virtualflow_api.atomic_file import atomic_write
from virtualflow_api.messages import OUTPUT_NOT_STORED

MAX_BACKLOG_BYTES = 1 << 30
"""The most that one callback's unwritten earlier files may take. Past this, a full disk is an error as in Keras."""


def _signature(data: bytes) -> int:
    """Returns a number that is equal for equal contents, although a `.keras` archive also holds the time of day."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            return archive.getinfo("model.weights.h5").CRC
    except (zipfile.BadZipFile, KeyError):
        return zlib.crc32(data)


def _write(path: str, data: bytes) -> None:
    if not folders.may_write(path):
        return
    if is_remote_path(path):
        with tf.io.gfile.GFile(path, "wb") as file:
            file.write(data)
        return
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(target) as file:
        file.write(data)


def _exists(path: str) -> bool:
    return bool(tf.io.gfile.exists(path)) if is_remote_path(path) else os.path.exists(path)


def _read(path: str) -> bytes | None:
    if not _exists(path):
        return None
    with (tf.io.gfile.GFile if is_remote_path(path) else open)(path, "rb") as file:
        return bytes(file.read())


class Files:
    """The part of every `fit`'s state that holds callbacks' files, also of earlier calls, whose state is dropped."""

    def __init__(self) -> None:
        worker = runtime.current().worker
        self._output = worker.output if worker else None
        if self._output:
            self._output.write_backlog = self._write_backlog
        self._patterns: dict[str, str] = {}
        self._latest: dict[str, dict[str, Any]] = {}
        self._placeholders: set[str] = set()

    def register(self, pattern: str) -> str:
        """Returns a key that is the same on all workers, even if each has a temporary folder of its own."""
        name = os.path.basename(pattern)
        keys = (f"{index}/{name}" for index in range(len(self._patterns) + 1))
        key = next(key for key in keys if self._patterns.setdefault(key, pattern) == pattern)
        return key

    def is_registered(self, pattern: str) -> bool:
        return pattern in self._patterns.values()

    def _folder(self, key: str) -> str:
        return os.path.dirname(self._patterns[key].partition("{")[0])

    def contents(self, key: str) -> bytes | None:
        return self._latest[key]["data"] if key in self._latest else None

    def put(self, key: str, path: str, data: bytes) -> None:
        before = self._latest.get(key, {})
        name = path.removeprefix(self._folder(key)).lstrip("/")
        versions, backlog = (*before.get("versions", ()), _signature(data)), before.get("backlog", {}) | {name: data}
        self._latest[key] = {"name": name, "data": data, "versions": versions, "backlog": backlog}
        if runtime.is_chief():
            self._write_backlog()
        elif not (self._output and self._output.has_backlog):
            self._latest = {each: latest | {"backlog": {}} for each, latest in self._latest.items()}

    def _write_backlog(self) -> None:
        """Writes the files that are waiting. In a job, those that find no room are tried again with each later one."""
        has_backlog = False
        for key in self.names(self._patterns):
            latest, left = self._latest[key], {}
            for name, data in latest.get("backlog", {}).items():
                if not self._try_writing(os.path.join(self._folder(key), name), data):
                    left[name], has_backlog = data, True
            self._latest[key] = latest | {"backlog": left}
            if sum(map(len, left.values())) - len(latest["data"]) > MAX_BACKLOG_BYTES:
                raise OSError(errno.ENOSPC, f"There is no room for {len(left)} files in {self._folder(key) or '.'}")
        if self._output:
            self._output.note_backlog(has_backlog)

    def _try_writing(self, path: str, data: bytes) -> bool:
        try:
            _write(path, data)
        except OSError as error:
            if not (self._output and is_full(error)):
                raise
            message = f"There is no room for files in {os.path.dirname(path) or '.'}. Training goes on"
            runtime.current().warn(OUTPUT_NOT_STORED, f"{message}, and they are written once there is.")
            return False
        return True

    def names(self, keys: Iterable[str]) -> dict[str, str]:
        return {key: self._latest[key]["name"] for key in keys if key in self._latest}

    def save(self) -> Tree:
        return dict(self._latest)

    def load(self, saved: Tree) -> None:
        self._latest = dict(saved)
        # A version that the state does not know may be a later call's, on a shared volume, and must stay.
        self.place(self._patterns, only_over_older=True)

    def place(self, keys: Iterable[str], only_over_older: bool = False) -> None:
        """Writes each latest file to this worker's disk, unless it is there already."""
        for key, name in self.names(keys).items():
            path, latest = os.path.join(self._folder(key), name), self._latest[key]
            found = None if path in self._placeholders else _read(path)
            signature = None if found is None else _signature(found)
            older = found is None or signature in latest["versions"]
            if signature != latest["versions"][-1] and (older or not only_over_older):
                self._try_writing(path, latest["data"])
            self._placeholders.discard(path)

    def make_placeholder(self, key: str, name: str, make: Callable[[str], bytes]) -> None:
        """Gives a newcomer's script some file to open, until the state of a later call brings the real one."""
        path = os.path.join(self._folder(key), name)
        if key not in self._latest and not _exists(path):
            _write(path, make(path))
            self._placeholders.add(path)


_files: "weakref.WeakKeyDictionary[Any, Files]" = weakref.WeakKeyDictionary()


def files() -> Files:
    """Returns the one `Files` of this run of the script."""
    if (job := runtime.current()) not in _files:
        _files[job] = Files()
    return _files[job]


class SavedModels:
    """Runs a `ModelCheckpoint` on every worker, with its writes going through `Files`."""

    def __init__(self, callback: keras.callbacks.ModelCheckpoint, model: keras.Model) -> None:
        self.overwrites = files().is_registered(str(callback.filepath))
        """Whether an earlier call has saved to the same path."""
        self.key = files().register(str(callback.filepath))
        self._callback = callback
        self._model = model
        self._save = model.save_weights if callback.save_weights_only else model.save

    def contents(self, path: str, **options: Any) -> bytes:
        """Returns the bytes that the callback would write to this path now."""
        # Keras saves only to a path, and the temporary folder is often on the disk that has filled up.
        needed = 4 * sum(math.prod(v.shape) * 8 for v in self._model.variables) + (1 << 20)
        places = [tempfile.gettempdir(), *["/dev/shm"] * os.access("/dev/shm", os.W_OK)]
        place = max(places, key=lambda place: min(needed, shutil.disk_usage(place).free))
        with tempfile.TemporaryDirectory(dir=place) as folder:
            self._save(private := os.path.join(folder, os.path.basename(path)), **options)
            return Path(private).read_bytes()

    def call(self, hook: str, *arguments: Any) -> None:
        def save(path: Any, **options: Any) -> None:
            files().put(self.key, str(path), self.contents(str(path), **options))

        with saves_redirected(self._callback, self._model, save):
            getattr(self._callback, hook)(*arguments)


class LoggedRows:
    """Runs a `CSVLogger` on every worker, on text in memory."""

    def __init__(self, callback: keras.callbacks.CSVLogger, model: keras.Model) -> None:
        self._path = str(callback.filename)
        self.key = files().register(self._path)
        self._callback = callback

    def contents(self, path: str) -> bytes:
        return b""

    def start(self) -> None:
        """Starts the file. This happens once in a call, and not again on a newcomer."""
        forget_csv_columns(self._callback)
        before = (files().contents(self.key) or _read(self._path) or b"") if self._callback.append else b""
        files().put(self.key, self._path, before)

    def call(self, hook: str, *arguments: Any) -> None:
        if hook == "on_epoch_end":
            before = files().contents(self.key) or b""
            files().put(self.key, self._path, before + csv_row(self._callback, not before, *arguments).encode())
