"""Tells quickly whether large plain data, such as a vocabulary, has changed. Flattening it would take seconds."""

import pickle
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Container
from typing import Any

import xxhash

from virtualflow.core.state.flat_values import attributes_of, has_state_dict, is_own_class, is_plain
from virtualflow.core.state.savers import saver_of

_LEAST_BYTES = 1 << 21
"""If data is smaller than this, `ObjectState` may keep a copy of it to go back to."""
_MAPPINGS = Counter, OrderedDict, defaultdict
_CLASSES = {id(kind) for kind in (*_MAPPINGS, list, dict, set, int, float, str)}


def bulk_checksum(value: object, held: Container[int]) -> str | None:
    """Returns None for a value that is small, or that holds more than collections and the script's plain objects.

    `held` has the ids of the objects that are saved elsewhere. The checksum counts only within this process.
    """
    sink = _Sink()
    try:
        _Walker(sink, held).dump(value)
    except (pickle.PicklingError, ValueError, RuntimeError):  # The last two come of cycles and of depth.
        return None
    return sink.digest.hexdigest() if sink.size > _LEAST_BYTES else None


class _Sink:
    def __init__(self) -> None:
        self.digest, self.size = xxhash.xxh3_128(), 0

    def write(self, data: Any) -> None:
        self.digest.update(data)
        self.size += len(data)


class _Walker(pickle.Pickler):
    def __init__(self, sink: _Sink, held: Container[int]) -> None:
        super().__init__(sink, protocol=5)
        self.fast = True  # Otherwise the bytes also depend on which equal values are the same object.
        self._held, self._seen = held, set[int]()

    def reducer_override(self, value: Any) -> Any:
        """Is called for all but Python's own scalars and collections."""
        kind = type(value)
        if kind in _MAPPINGS or id(value) in _CLASSES:
            return NotImplemented
        is_data = is_plain(kind) and is_own_class(kind) and not (has_state_dict(value) or saver_of(value))
        if not is_data or id(value) in self._held or id(value) in self._seen:
            raise pickle.PicklingError
        self._seen.add(id(value))
        return list, ([id(kind), attributes_of(value)],)
