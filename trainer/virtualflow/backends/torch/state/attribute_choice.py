"""Which attributes of a module, an optimizer, a dataset or a sampler are training state, and how each is compared."""

import argparse
import dis
import types
from collections import deque
from collections.abc import Set
from typing import Any

import numpy as np
import torch
from torch.utils import data

from virtualflow.core.state.flat_values import is_own_class
from virtualflow.core.state.outside_variables import Reach

_ARRAYS = torch.Tensor, np.ndarray
_COLLECTIONS = list, dict, set, deque
_MUTABLE = *_ARRAYS, *_COLLECTIONS, torch.Generator, types.SimpleNamespace, argparse.Namespace
_MOST_BYTES, _MOST_ITEMS = 16 << 20, 1 << 16
"""What a dataset holds beyond this is taken for its data, which is too costly to compare at each save."""


class AttributeChoice:
    """Decides from the script's code. A dataset may cache what its worker reads, and a loader replays a sampler."""

    def __init__(self, owner: object, reach: Reach, named_by_loop: Set[str]) -> None:
        """`named_by_loop` has the attributes that code names outside the methods of such owners."""
        self._is_data = not isinstance(owner, torch.nn.Module | torch.optim.Optimizer)  # A dataset needs no base class.
        self._is_replayed = isinstance(owner, data.Sampler) and is_own_class(type(owner))
        self._named, self._reach = named_by_loop, reach
        self._methods = _methods_of(type(owner))
        called = (self._methods[name] for name in self._methods.keys() & named_by_loop if not name.startswith("__"))
        self._through_methods = {name for each in called for name in each.__code__.co_names}
        others = self._methods.keys() - named_by_loop - {"__init__"} if self._is_replayed else ()
        self._advanced = {name for each in others for name in _stored_by(self._methods[each])}

    def counts(self, key: str) -> bool:
        if self._is_replayed:
            return self.is_set_by_loop(key) and key not in self._advanced
        return not self._is_data or key in self._reach.attribute_names

    def is_set_by_loop(self, key: str) -> bool:
        """Returns whether the loop's code names the attribute, or calls a method of the owner's that does."""
        return key in self._named or key in self._through_methods

    def is_watched(self, key: str, value: Any) -> bool:
        """Returns whether the value is compared by its contents, and not only by its identity."""
        if self._is_data and (self._is_replayed or not self.is_set_by_loop(key) or _is_large(value)):
            return False
        return _is_mutable(value)


def _is_mutable(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_is_mutable, value))
    return isinstance(value, _MUTABLE) or is_own_class(type(value))


def _is_large(value: Any) -> bool:
    if isinstance(value, _ARRAYS):
        return bool(getattr(value, "is_sparse", False) or value.nbytes > _MOST_BYTES)
    if isinstance(value, (*_COLLECTIONS, tuple)):
        if len(value) > _MOST_ITEMS:
            return True
        items = list(value.values() if isinstance(value, dict) else value)
        # The first item stands for all, as in a list of images.
        return bool(items) and (_is_large(items[0]) or getattr(items[0], "nbytes", 0) * len(items) > _MOST_BYTES)
    return False


def _methods_of(kind: type) -> dict[str, types.FunctionType]:
    members = {name: each for base in reversed(kind.__mro__) if is_own_class(base) for name, each in vars(base).items()}
    return {name: each for name, each in members.items() if isinstance(each, types.FunctionType)}


def _stored_by(method: types.FunctionType) -> set[str]:
    return {each.argval for each in dis.get_instructions(method) if each.opname == "STORE_ATTR"}
