"""The files of `ModelCheckpoint` and `CSVLogger`.

Only the chief writes them as training goes. But the chief can change, workers need not share a file system, and every
worker may load the best weights after `fit`. So each callback's latest file is part of the training state, and a worker
that does not find it on its own disk puts it there.
"""

import io
import os
import tempfile
import uuid
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from virtualflow import runtime
from virtualflow.codec import Tree
from virtualflow.compat.keras_callbacks import csv_row, forget_csv_columns, saves_redirected
from virtualflow.compat.keras_saving import is_remote_path


def _signature(data: bytes) -> int:
    """Equal for files with the same contents, although a `.keras` archive also holds the time of day."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            return archive.getinfo("model.weights.h5").CRC
    except (zipfile.BadZipFile, KeyError):
        return zlib.crc32(data)


def _write(path: str, data: bytes) -> None:
    if not runtime.current().may_write(path):
        return
    if is_remote_path(path):
        with tf.io.gfile.GFile(path, "wb") as file:
            file.write(data)
        return
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    partial.write_bytes(data)
    partial.replace(target)


def _exists(path: str) -> bool:
    return bool(tf.io.gfile.exists(path)) if is_remote_path(path) else os.path.exists(path)


def _read(path: str) -> bytes | None:
    if not _exists(path):
        return None
    with (tf.io.gfile.GFile if is_remote_path(path) else open)(path, "rb") as file:
        return bytes(file.read())


class Files:
    """A part of every `fit`'s state. It carries earlier calls' files along, since their own state is dropped."""

    def __init__(self) -> None:
        self.chief = True
        self._patterns: dict[str, str] = {}
        self._latest: dict[str, dict[str, Any]] = {}
        self._stand_ins: set[str] = set()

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
        versions = self._latest[key]["versions"] if key in self._latest else ()
        name = path.removeprefix(self._folder(key)).lstrip("/")
        self._latest[key] = {"name": name, "data": data, "versions": (*versions, _signature(data))}
        if self.chief:
            _write(path, data)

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
            found = None if path in self._stand_ins else _read(path)
            signature = None if found is None else _signature(found)
            older = found is None or signature in latest["versions"]
            if signature != latest["versions"][-1] and (older or not only_over_older):
                _write(path, latest["data"])
            self._stand_ins.discard(path)

    def stand_in(self, key: str, name: str, make: Callable[[str], bytes]) -> None:
        """Gives a newcomer's script some file to open, until the state of a later call brings the real one."""
        path = os.path.join(self._folder(key), name)
        if key not in self._latest and not _exists(path):
            _write(path, make(path))
            self._stand_ins.add(path)


_files: "weakref.WeakKeyDictionary[Any, Files]" = weakref.WeakKeyDictionary()


def files() -> Files:
    return _files.setdefault(runtime.current(), Files())


class SavedModels:
    """Runs a `ModelCheckpoint` on every worker, with its writes going through `Files`."""

    def __init__(self, callback: keras.callbacks.ModelCheckpoint, model: keras.Model) -> None:
        self.overwrites = files().is_registered(str(callback.filepath))
        """Whether an earlier call has had the same path."""
        self.key = files().register(str(callback.filepath))
        self._callback = callback
        self._model = model
        self._save = model.save_weights if callback.save_weights_only else model.save

    def contents(self, path: str, **options: Any) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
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
        """Once a call, and not again for a newcomer."""
        forget_csv_columns(self._callback)
        before = (files().contents(self.key) or _read(self._path) or b"") if self._callback.append else b""
        files().put(self.key, self._path, before)

    def call(self, hook: str, *arguments: Any) -> None:
        if hook == "on_epoch_end":
            before = files().contents(self.key) or b""
            files().put(self.key, self._path, before + csv_row(self._callback, not before, *arguments).encode())
