"""Which attributes of a module, an optimizer, a dataset or a sampler are training state, and how each is compared."""

import argparse
import dis
import functools
import inspect
import types
from collections import deque
from typing import Any

import numpy as np
import torch
from torch.utils import data

from virtualflow.core.state.flat_values import is_own_class
from virtualflow.core.state.outside_variables import Reach

_MUTABLE = torch.Tensor, np.ndarray, list, dict, set, deque, torch.Generator, types.SimpleNamespace, argparse.Namespace
_IMMUTABLE = str, bytes, int, float, types.NoneType


class AttributeChoice:
    """Decides from the script's code. A dataset may cache what its worker reads, and a loader replays a sampler."""

    def __init__(self, owner: object, reach: Reach, named_by_loop: frozenset[str]) -> None:
        """`named_by_loop` has the attributes that code names outside the methods of such owners."""
        self._is_data = not isinstance(owner, torch.nn.Module | torch.optim.Optimizer)  # A dataset needs no base class.
        self._is_replayed = isinstance(owner, data.Sampler) and is_own_class(type(owner))
        self._named, self._reach = named_by_loop, reach
        kind: type = type(owner)
        self._through_methods = _named_through(kind, named_by_loop)
        methods = _methods_of(kind) if self._is_replayed else {}
        others = methods.keys() - named_by_loop - {"__init__"}
        self._advanced = {name for each in others for name in _stored_by(methods[each])}

    def counts(self, key: str) -> bool:
        if self._is_replayed:
            return self.is_set_by_loop(key) and key not in self._advanced
        return not self._is_data or key in self._reach.attribute_names or self.is_set_by_loop(key)

    def is_set_by_loop(self, key: str) -> bool:
        """Returns whether the loop's code names the attribute, or calls a method of the owner's that does."""
        return key in self._named or key in self._through_methods

    def is_watched(self, key: str, value: Any) -> bool:
        """Returns whether the value is compared by its contents, and not only by its identity."""
        if self._is_replayed or isinstance(value, _IMMUTABLE):
            return False
        return self.is_set_by_loop(key) or (not self._is_data and _is_mutable(value))


def _is_mutable(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_is_mutable, value))
    return isinstance(value, _MUTABLE) or is_own_class(type(value))


@functools.lru_cache(256)
def _named_through(kind: type, called: frozenset[str]) -> set[str]:
    """Returns the names in those of a class's methods that are `called`, and in the methods that these call."""
    methods, names = _methods_of(kind), set[str]()
    waiting = [name for name in called if not name.startswith("__")]
    for name in waiting:
        if method := methods.pop(name, None):
            names.update(found := getattr(inspect.unwrap(method), "__code__", method.__code__).co_names)
            waiting += [each for each in found if not each.startswith("__")]
    return names


def _methods_of(kind: type) -> dict[str, types.FunctionType]:
    members = {name: each for base in reversed(kind.__mro__) for name, each in vars(base).items()}
    return {name: each for name, each in members.items() if isinstance(each, types.FunctionType)}


def _stored_by(method: types.FunctionType) -> set[str]:
    return {each.argval for each in dis.get_instructions(method) if each.opname == "STORE_ATTR"}
