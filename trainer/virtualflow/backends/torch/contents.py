"""Telling whether anything within an object has changed, whatever its size and whoever wrote its class.

Unlike the core's `content_hash`, this is compared only within one process. So it can leave Python's own collections to
the C code of pickle, which is quick enough for a dataset's list of examples. Nothing is ever unpickled.
"""

import contextlib
import pickle
from collections.abc import Collection, Container
from types import BuiltinFunctionType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
import xxhash

from virtualflow.backends.torch.data.nesting import bytes_of, is_dense
from virtualflow.backends.torch.internals.autograd import version_of
from virtualflow.core.state.background import Background
from virtualflow.core.state.flat_values import is_handle
from virtualflow.core.state.savers import saver_of

_CHUNK_BYTES = 1 << 24


def checksums_of(values: Collection[object], skipped: Container[int]) -> list[int]:
    """Returns for each value a number that changes with its contents.

    It does not look into objects whose ids are `skipped`, nor into handles, datasets, optimizers and what a library's
    thread runs on.
    """
    distinct = {id(value): value for value in values}  # All of a model's layers may hold its configuration.
    background = Background()
    checksums = {key: _checksum(value, skipped, background) for key, value in distinct.items()}
    return [checksums[id(value)] for value in values]


def _checksum(value: object, skipped: Container[int], background: Background) -> int:
    digest = xxhash.xxh3_64()
    with contextlib.suppress(RecursionError):  # What lies this deep is left out.
        _Walker(digest, skipped, background).dump(value)
    return digest.intdigest()


class _Walker(pickle.Pickler):
    def __init__(self, digest: Any, skipped: Container[int], background: Background) -> None:
        super().__init__(SimpleNamespace(write=digest.update), protocol=5)
        self._digest, self._skipped, self._background = digest, skipped, background

    def reducer_override(self, value: Any) -> Any:
        """Is called for all but Python's own scalars and collections. As a state, the contents may have cycles."""
        return NotImplemented if value is object else (object, (), self._contents(value))

    def _contents(self, value: Any) -> Any:
        kind = type(value)  # `isinstance` would ask a proxy for its class.
        if id(value) in self._skipped or issubclass(kind, type | ModuleType | FunctionType | BuiltinFunctionType):
            return id(value)
        if issubclass(kind, torch.Tensor):
            # A library's object may hold a whole model, whose weights are too many to read.
            is_read = is_dense(value) and not (value.is_meta or value.is_quantized or kind is torch.nn.Parameter)
            return self._elements(bytes_of(value)) if is_read else (id(value), version_of(value))
        if issubclass(kind, np.ndarray | np.generic):
            return id(value) if getattr(value, "mode", "") == "r" else self._elements(np.asarray(value))
        if kind is torch.Generator:
            return value.get_state()
        if is_handle(kind) or saver_of(value) or self._background.serves(value):
            return kind.__name__
        try:
            return [list(part) if hasattr(part, "__next__") else part for part in value.__reduce_ex__(5)[1:]]
        except Exception:  # It belongs to this process, as a socket does.
            return kind.__name__

    def _elements(self, array: np.ndarray) -> Any:
        if array.dtype.hasobject:
            return array.tolist()
        rows = np.atleast_1d(array)
        step = max(1, _CHUNK_BYTES * len(rows) // max(1, rows.nbytes))
        for start in range(0, len(rows), step):
            self._digest.update(np.ascontiguousarray(rows[start : start + step]).reshape(-1).view(np.uint8))
        return array.shape
