"""Reads how far an iterator of `itertools` has got. Up to Python 3.13, pickling it would tell."""

import ctypes
import gc
import sys
from typing import Any

_MAX_COUNT = 1 << 32


def hides_its_state(value: object) -> bool:
    return sys.version_info >= (3, 14) and type(value).__module__ == "itertools"


def state_of(iterator: object) -> list[Any]:
    """Returns the objects that the iterator holds, and its counters.

    It assumes that the counters follow the object's header. A larger number there is an address, which differs between
    processes.
    """
    size = (type(iterator).__basicsize__ - object.__basicsize__) // ctypes.sizeof(ctypes.c_ssize_t)
    words = (ctypes.c_ssize_t * size).from_address(id(iterator) + object.__basicsize__)
    held = gc.get_referents(iterator)
    addresses = set(map(id, held))
    return [held, [word for word in words if abs(word) < _MAX_COUNT and word not in addresses]]
