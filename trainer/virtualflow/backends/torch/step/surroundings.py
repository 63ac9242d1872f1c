"""Finding the script's variables that a function can change, cheaply enough to do so around every step."""

import functools
import random
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from io import IOBase
from itertools import chain
from operator import call, is_
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from virtualflow.backends.torch.generators import GENERATORS
from virtualflow.backends.torch.internals.autograd import version_of
from virtualflow.backends.torch.internals.modules import (
    buffers_of,
    hooks_of,
    is_derived_weight,
    own_attributes,
    state_tables_of,
)
from virtualflow.backends.torch.step.nodes import NUMPY_GENERATOR
from virtualflow.core.internals.attributes import restore_attribute
from virtualflow.core.own_code import is_own_function
from virtualflow.core.state.background import Background
from virtualflow.core.state.flat_values import is_own_class
from virtualflow.core.state.outside_variables import UNSET, places_used_by

_MOST_ITEMS = 64
"""If a collection has more items than this, only its length is watched at every step."""
_MOST_BYTES = 1 << 16
"""A larger array is not watched at every step."""
_PLAIN = {int, float, bool, str, bytes, type(None), ModuleType}
_GLOBAL_GENERATORS = torch.default_generator, random.random.__self__, NUMPY_GENERATOR  # type: ignore[attr-defined]


class Surroundings:
    """The values that a function can reach now, by names such as `stats['loss']`.

    It follows the script's own functions and classes, collections, and modules. Of a library's module in the state
    it follows only the attributes that the script's code names. What it does not follow is left to `Interiors`.
    """

    def __init__(
        self, function: object, parameters: Mapping[str, torch.Tensor], modules: Mapping[str, torch.nn.Module]
    ) -> None:
        self.values: dict[str, Any] = {}
        self.holders: dict[str, tuple[Any, Any]] = {}
        """For each value, the object and the key under which it lies, or else None and a function that assigns it."""
        self.objects: dict[str, Any] = {}
        """Every value that is no plain one, under the first name by which it was reached."""
        self.large: dict[str, Any] = {}
        """The collections and arrays that are too large to look into."""
        self.foreign: dict[str, Any] = {}
        """The objects of libraries."""
        self.datasets: list[str] = []
        """The names of the script's own objects that yield items, and so may fill a cache while a node loads rows."""
        self.generators: dict[str, Any] = {}
        self.iterators: list[str] = []
        self.mentions_data = False
        """Whether the script's code may write through a tensor's `data`, which PyTorch does not count as a write."""
        self.held = {*map(id, parameters.values()), *map(id, modules.values()), *map(id, _GLOBAL_GENERATORS), id(UNSET)}
        """The ids of the objects whose changes are seen to elsewhere."""
        self.background = Background()
        self._seen = set(self.held)
        self._places: set[object] = set()
        self._views: list[Iterable[Any]] = []
        self._readers: list[Callable[[], Any]] = []
        """These two give, at any time, all the values by which the search has gone."""
        self._mutable: dict[str, Any] = {}
        self._mentioned: set[str] = set()
        self._waiting: list[tuple[str, Any]] = [("function", function)]
        for name, module in modules.items():
            if _is_own(type(module)):
                self._add_attributes(name or "model", module, own_attributes(module))
            else:
                self.foreign[name or "model"] = module
                self._views.append(vars(module).values())
            self._views += (tables := [table.values() for table in hooks_of(module)])
            self._waiting += [("hook", hook) for table in tables for hook in table]
        self._visit_waiting()
        for name, module in modules.items():
            keys = vars(module).keys()
            if ("setattr" in self._mentioned or not keys.isdisjoint(self._mentioned)) and not _is_own(type(module)):
                self._add_mentioned(name or "model", module)
        self._visit_waiting()
        self._found = self._read()
        self.contents = self.read_contents()
        """This holds a summary of each value that can change in place, and the summary changes with the value."""

    def is_current(self) -> bool:
        """Returns whether a new search would find the same objects. That takes far less time than the search."""
        now = self._read()
        return len(now) == len(self._found) and all(map(is_, now, self._found))

    def read_contents(self) -> dict[str, object]:
        return {name: _contents(value) for name, value in self._mutable.items()}

    def _read(self) -> list[Any]:
        return [*chain.from_iterable(self._views), *map(call, self._readers)]

    def find(self, name: str) -> Any:
        return self.values.get(name, self.objects.get(name))

    def assign(self, name: str, value: Any) -> None:
        holder, key = self.holders[name]
        if holder is None:
            key(value)
        elif isinstance(holder, dict | list | deque):
            holder[key] = value
        elif not isinstance(holder, tuple):
            restore_attribute(holder, key, value)

    def _add(self, name: str, value: Any, holder: Any, key: Any) -> None:
        while name in self.values:
            name += " (another)"
        self.values[name], self.holders[name] = value, (holder, key)
        if type(value) not in _PLAIN:
            self._waiting.append((name, value))

    def _add_attributes(self, name: str, owner: object, attributes: Mapping[str, Any]) -> None:
        of_threads = self.background.assigns(type(owner))
        for key, value in list(attributes.items()):
            if key not in of_threads:
                self._add(f"{name}.{key}", value, owner, key)
        self._views.append(getattr(owner, "__dict__", {}).values())
        self._waiting.append(("class", type(owner)))

    def _add_mentioned(self, name: str, module: torch.nn.Module) -> None:
        for key, value in own_attributes(module).items():
            is_meant = key in self._mentioned or ("setattr" in self._mentioned and not key.startswith("_"))
            if is_meant and not is_derived_weight(module, key):
                self._add(f"{name}.{key}", value, module, key)

    def _visit_waiting(self) -> None:
        for name, value in self._waiting:
            if id(value) not in self._seen:
                self._seen.add(id(value))
                self.objects[name] = value
                self._visit(name, value)
        self._waiting.clear()

    def _visit(self, name: str, value: Any) -> None:
        kind = type(value)  # `isinstance` would ask a proxy for its class.
        if kind is FunctionType:
            self._visit_function(name, value)
        elif issubclass(kind, torch.Tensor):
            self._mutable[name] = value
        elif issubclass(kind, type):
            methods, attributes = _members(value)
            self._waiting += [("method", method) for method in methods]
            for key in attributes:
                self._add(f"{value.__name__}.{key}", getattr(value, key), None, functools.partial(setattr, value, key))
                self._readers.append(functools.partial(getattr, value, key, UNSET))
        elif issubclass(kind, dict | list | tuple | deque | set):
            self._mutable[name] = value
            if len(value) > _MOST_ITEMS or issubclass(kind, set):
                self.large[name] = value
            else:
                self._views.append(value.values() if issubclass(kind, dict) else value)
                for index, item in list(value.items() if issubclass(kind, dict) else enumerate(value)):
                    self._add(f"{name}[{index!r}]", item, value, index)
        elif issubclass(kind, torch.nn.Module):
            self._add_attributes(name, value, own_attributes(value))
            members = *value.named_children(), *value.named_parameters(recurse=False), *buffers_of(value).items()
            self._waiting += [(f"{name}.{key}", member) for key, member in members]
            self._views += [table.values() for table in state_tables_of(value).values() if isinstance(table, dict)]
        elif issubclass(kind, np.ndarray):
            (self._mutable if value.nbytes <= _MOST_BYTES else self.large)[name] = value
        elif issubclass(kind, GENERATORS) and not issubclass(kind, random.SystemRandom):
            self.generators[name] = value
        elif kind is MethodType:
            self._waiting += [("self", value.__self__), (name, value.__func__)]
        elif kind is functools.partial:
            self._waiting += [(name, value.func), ("arguments", value.args), ("keywords", value.keywords)]
        elif kind is SimpleNamespace or _is_own(kind):
            self._add_attributes(name, value, getattr(value, "__dict__", {}))
            self.datasets += [name] if hasattr(kind, "__getitem__") else []
        else:
            self.foreign[name] = value

    def _visit_function(self, name: str, function: FunctionType) -> None:
        if wrapped := vars(function).get("__wrapped__"):
            self._waiting.append((name, wrapped))
        if not is_own_function(function):
            return
        self._mentioned |= _words_in(function.__code__)
        self.mentions_data |= "data" in function.__code__.co_names
        self._waiting += [(f"a default of {function.__name__}", value) for value in function.__defaults__ or ()]
        for place in places_used_by(function):
            if place.key not in self._places:
                self._places.add(place.key)
                self._readers.append(place.read)
                self._add(place.name, place.value, None, place.assign)
                if _is_iterator(place.value):
                    self.iterators.append(place.name)


def _contents(value: Any) -> object:
    if isinstance(value, torch.Tensor):
        return version_of(value), value.is_leaf and value.grad is not None and version_of(value.grad)
    return value.tobytes() if isinstance(value, np.ndarray) else len(value)


_is_own: Callable[[type], bool] = functools.lru_cache(1024)(is_own_class)


@functools.lru_cache(1024)
def _words_in(code: CodeType) -> frozenset[str]:
    """Returns the names and strings with which code may refer to an attribute."""
    inner = [_words_in(each) for each in code.co_consts if isinstance(each, CodeType)]
    return frozenset(code.co_names).union((each for each in code.co_consts if isinstance(each, str)), *inner)


def _is_iterator(value: object) -> bool:
    return hasattr(type(value), "__next__") and not issubclass(type(value), IOBase)


@functools.lru_cache(1024)
def _members(kind: type) -> tuple[list[FunctionType], list[str]]:
    """Returns the methods that the script has written for a class, but for `__init__`, and its other attributes."""
    members = [member for base in filter(is_own_class, kind.__mro__) for member in vars(base).items()]
    methods = [getattr(each, "__func__", each) for name, each in members if name != "__init__"]
    plain = [name for name, each in members if not name.startswith("__") and not hasattr(each, "__get__")]
    return [each for each in methods if isinstance(each, FunctionType)], plain
