"""Hashes the contents of any object, to see whether it has changed. It walks as pickle does, and never unpickles."""

import hashlib
import io
import pickle
import types
from typing import Any

import numpy as np

from virtualflow.core.internals import iterators
from virtualflow.core.state.savers import saver_of


class _Enough(Exception):
    pass


class _Sink:
    def __init__(self, limit: float) -> None:
        self.hash = hashlib.sha256()
        self._room = limit

    def write(self, data: Any) -> None:
        view = memoryview(data).cast("B")
        self.hash.update(view[: int(min(self._room, len(view)))])
        self._room -= len(view)
        if self._room <= 0:
            raise _Enough


class _Hasher(pickle.Pickler):
    def __init__(self, sink: _Sink, variables: bool, skipped: object) -> None:
        super().__init__(sink, protocol=5)
        self._sink = sink
        self._variables = variables
        self._skipped = skipped

    def persistent_id(self, value: Any) -> Any:
        """Returns a substitute for a value that pickle would refuse, or would write differently in another process."""
        match value:
            case _ if value is self._skipped:
                return "skipped"
            case np.ndarray() if value.dtype.kind in "biufc":
                self._sink.write(np.ascontiguousarray(value).reshape(-1).view(np.uint8))
                return f"{value.dtype}{value.shape}"
            case set() | frozenset():
                return sorted(map(repr, value))
            case type() | types.FunctionType() | types.MethodType():
                return getattr(value, "__qualname__", "method")
            case types.GeneratorType(gi_frame=frame):
                return [frame.f_lasti, dict(frame.f_locals)] if frame else "exhausted"
            case _ if iterators.hides_its_state(value):
                return iterators.state_of(value)
            case types.ModuleType():
                return value.__name__
            case io.TextIOWrapper() | io.BufferedWriter():
                return "file"
        saver = saver_of(value)
        return saver.hashed(value, self._variables) if saver else None


def content_hash(
    value: object, limit: float = float("inf"), variables: bool = True, skipped: object = ...
) -> str | None:
    """Returns a hash of the value's first `limit` bytes, or None if it is a handle, such as a lock.

    `variables` says whether the values of a framework's variables count. The object `skipped` is left out wherever it
    occurs.
    """
    for has_cycles in (False, True):
        hasher = _Hasher(sink := _Sink(limit), variables, skipped)
        hasher.fast = not has_cycles  # Otherwise the bytes also depend on which equal strings are the same object.
        try:
            hasher.dump(value)
        except _Enough:
            pass
        except Exception:  # An object's `__reduce__` may raise anything.
            continue
        return sink.hash.hexdigest()
    return None
