"""Turns the script's objects into trees that the codec can store, and back. This is part of the checkpoint format.

Plain values stand for themselves, and anything else becomes a pair of a kind and its contents. The result is called a
flat value. Restoring runs no code of a class and imports nothing. It makes objects only of the script's own classes, of
a few of Python's, and of those that have a `Saver`.
"""

import argparse
import datetime
import decimal
import enum
import inspect
import io
import math
import pathlib
import random
import sys
import types
import uuid
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from virtualflow.core.codec import Tree
from virtualflow.core.internals.attributes import is_attachment, restore_attribute
from virtualflow.core.own_code import is_own_function, own_file
from virtualflow.core.state import data_frames, savers
from virtualflow.core.state.background import Background
from virtualflow.core.state.content_hash import content_hash
from virtualflow.core.state.live_answer import LiveAnswer
from virtualflow.core.state.savers import CannotRestore

LOCAL = ("local", None)
"""The flat value of something that belongs to one process and is not saved, such as a file or a function."""

_MAX_DEPTH = 32
_SCALARS = int, str, float
_COLLECTIONS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset, "deque": deque}
_FACTORIES = {factory.__name__: factory for factory in (list, dict, set, int, float, str)}
_MAPPINGS = {"Counter": Counter, "OrderedDict": OrderedDict}
_IN_PLACE = {"array", "generator", "random state", "random", "state dict", "object", "instance", "data frame"}
_IN_PLACE |= {"list", "set", "deque", "bounded deque", "dict", "defaultdict", "Counter", "OrderedDict"}
_HANDLES = {"threading", "_thread", "logging", "_io", "builtins", "functools", "virtualflow"}
_HANDLES |= {
    "tqdm",
    "rich",
    "matplotlib",
    "tensorboard",
    "tensorboardX",
    "wandb",
    "mlflow",
}  # These only report progress.
_VALUES: dict[str, tuple[type, Callable[[Any], Tree], Callable[[Any], Any]]] = {
    "path": (pathlib.PurePath, str, pathlib.Path),
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "timedelta": (datetime.timedelta, lambda t: [t.days, t.seconds, t.microseconds], lambda t: datetime.timedelta(*t)),
    "decimal": (decimal.Decimal, str, decimal.Decimal),
    "complex": (complex, repr, complex),
    "range": (range, lambda r: [r.start, r.stop, r.step], lambda r: range(*r)),
    "bytearray": (bytearray, bytes, bytearray),
}


def has_state_dict(value: object) -> bool:
    kind = type(value)
    return callable(getattr(kind, "state_dict", None)) and callable(getattr(kind, "load_state_dict", None))


def attributes_of(owner: object) -> dict[str, Any]:
    """Returns an object's attributes and slots, without our attachments and those that each worker sets for itself."""
    slots = [n for kind in type(owner).__mro__ for n, d in vars(kind).items() if inspect.ismemberdescriptor(d)]
    found = {name: getattr(owner, name) for name in slots if not name.startswith("__") and hasattr(owner, name)}
    hidden = savers.per_worker_attributes(owner)
    found |= getattr(owner, "__dict__", {})
    return {name: value for name, value in found.items() if name not in hidden and not is_attachment(name)}


def is_plain(kind: type) -> bool:
    """Returns whether the class's objects hold nothing but their attributes."""
    return kind.__new__ is object.__new__ and (bool(kind.__dictoffset__) or hasattr(kind, "__slots__"))


def is_own_class(kind: type) -> bool:
    """Returns whether the script's author wrote the class, and not an installed library."""
    return kind.__module__ == "__main__" or bool(own_file(kind.__module__))


def _may_make(kind: type) -> bool:
    return kind in (types.SimpleNamespace, argparse.Namespace) or (is_own_class(kind) and is_plain(kind))


def _name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def is_handle(kind: type) -> bool:
    """Returns whether the class's objects belong to one process, or only report."""
    return kind.__module__.split(".")[0] in _HANDLES or savers.is_of_framework_package(kind)


@dataclass
class Flattener:
    """Turns a value into a flat value when called, and notes what it meets on the way. It does not copy arrays."""

    trained: Container[int]
    """The ids of the variables that are in other parts of the training state.

    If it maps them to names, they may be objects of any kind, and a newcomer must have the same one in the same place.
    """
    lasting: Container[int] = ()
    """The ids of arrays that the script may hold too, so that they are restored in place."""
    most_bytes: float = math.inf
    """An array larger than this is not saved, and only a sample tells whether it has changed."""
    arrays: list[np.ndarray] = field(default_factory=list)
    """All the arrays that it has met."""
    met_opaque: bool = False
    """Whether it has met an object that holds state which cannot be taken out of it."""
    prerequisites: list[str] = field(default_factory=list)
    """A description of each object met that a newcomer must make for itself.

    The description changes when any state of the object changes that cannot be saved.
    """

    def __call__(self, value: Any, above: tuple[int, ...] = ()) -> Tree:
        if type(value) in _SCALARS:
            return value
        if isinstance(value, enum.Enum):
            return "enum", [_name_of(type(value)), self(value.value)]
        if isinstance(value, LiveAnswer):
            return self._local(value)
        if value is None or isinstance(value, bool | int | float | str | bytes | np.generic):
            return value
        if id(value) in above:
            return self._local(value)
        if len(above) > _MAX_DEPTH:
            return self._opaque(value)
        above = (*above, id(value))
        return self._numbers(value) or self._collection(value, above) or self._object(value, above)

    def _numbers(self, value: Any) -> Tree:
        if type(value) in (np.ndarray, np.memmap) and value.dtype.kind not in "OV":
            if getattr(value, "mode", "") == "r":
                return self._local(value)
            if value.nbytes > self.most_bytes:
                return self._opaque(np.asarray(value.flat[:: max(1, value.size // 1021)]))
            self.arrays.append(value)
            return "array in place" if id(value) in self.lasting else "array", np.asarray(value)
        if isinstance(value, np.random.Generator):
            return "generator", value.bit_generator.state
        if isinstance(value, np.random.RandomState):
            return "random state", value.get_state()
        if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            return "random", value.getstate()
        return next(((kind, pack(value)) for kind, (base, pack, _) in _VALUES.items() if isinstance(value, base)), None)

    def _collection(self, value: Any, above: tuple[int, ...]) -> Tree:
        if isinstance(value, dict):
            pairs = [[self(key, above), self(item, above)] for key, item in value.items()]
            if isinstance(value, defaultdict):
                factory = next((name for name, known in _FACTORIES.items() if known is value.default_factory), None)
                self.prerequisites += [] if factory else ["defaultdict"]
                return "defaultdict", [factory, pairs]
            return next((name for name, kind in _MAPPINGS.items() if type(value) is kind), "dict"), pairs
        for kind, collection in _COLLECTIONS.items():
            if isinstance(value, collection):
                items = [self(item, above) for item in value]
                if isinstance(value, tuple) and hasattr(value, "_fields"):
                    return "named tuple", [_name_of(type(value)), items]
                if isinstance(value, deque) and value.maxlen is not None:
                    return "bounded deque", [value.maxlen, items]
                return kind, sorted(items, key=repr) if isinstance(value, set | frozenset) else items
        return None

    def _object(self, value: Any, above: tuple[int, ...]) -> Tree:
        kind = type(value)
        if isinstance(self.trained, Mapping) and id(value) in self.trained:
            return self._described(self.trained[id(value)])
        saver = savers.saver_of(value)
        if has_state_dict(value):
            self.prerequisites.append((saver and saver.identity(value)) or kind.__name__)
            return "state dict", self(value.state_dict(), above)
        if saver:
            return self._of_a_framework(value, saver)
        if isinstance(value, io.IOBase):
            return self._local(value)
        if _may_make(kind):
            return "instance", [_name_of(kind), self._attributes(value, above)]
        if savers.is_callback(value):
            self.prerequisites.append(kind.__name__)
            return "object", self._attributes(value, above)
        if data_frames.is_frame(value):
            return self._frame(value, above)
        if isinstance(value, Iterator) or (isinstance(value, types.FunctionType) and is_own_function(value)):
            return self._opaque(value)
        if is_handle(kind) or isinstance(value, type) or Background().serves(value) or not content_hash(value, 1 << 20):
            return self._local(value)
        return self._of_a_library(value, above)

    def _of_a_framework(self, value: Any, saver: savers.Saver) -> Tree:
        if (contents := saver.save(value, self.trained)) is None:
            return self._described(identity) if (identity := saver.identity(value)) else self._local(value)
        if prerequisite := saver.prerequisite(value):
            self.prerequisites.append(prerequisite)
        if saver.is_array:
            self.arrays.append(value)
            if id(value) not in self.lasting and not prerequisite:
                return "new", (saver.kind, contents)
        return saver.kind, contents

    def _frame(self, value: Any, above: tuple[int, ...]) -> Tree:
        if np.sum(value.memory_usage()) > self.most_bytes:
            return self._opaque(value)
        try:
            return "data frame", self(data_frames.take_apart(value), above)
        except data_frames.UnknownColumn:
            return self._opaque(value)

    def _of_a_library(self, value: Any, above: tuple[int, ...]) -> Tree:
        """Saves a library object's attributes, if they are all that it holds and none is another such object."""
        inner = _Shallow(self.trained, self.lasting, self.most_bytes)
        attributes = inner._attributes(value, above)
        if not is_plain(type(value)) or inner.is_deeper:
            return self._opaque(value)
        self.arrays += inner.arrays
        self.prerequisites += [type(value).__name__, *inner.prerequisites]
        return "object", attributes

    def _attributes(self, owner: Any, above: tuple[int, ...]) -> dict[str, Tree]:
        return {name: self(value, above) for name, value in attributes_of(owner).items()}

    def _local(self, value: Any) -> Tree:
        self.prerequisites.append(type(value).__name__)
        return LOCAL

    def _opaque(self, value: Any) -> Tree:
        return self._described(f"{type(value).__name__} {content_hash(value) or uuid.uuid4()}")

    def _described(self, description: str) -> Tree:
        self.met_opaque = True
        self.prerequisites.append(description)
        return LOCAL


class _Shallow(Flattener):
    """Flattens the attributes of a library object, and only notes it if one of them is another such object."""

    is_deeper = False

    def _of_a_library(self, value: Any, above: tuple[int, ...]) -> Tree:
        self.is_deeper = True
        return LOCAL


def is_local(flat: Tree) -> bool:
    return isinstance(flat, tuple) and flat[0] == "local"


def is_only_local(flat: Tree) -> bool:
    """Returns whether a flat value is `LOCAL`, or a collection of nothing else."""
    if isinstance(flat, tuple) and flat[0] in (*_COLLECTIONS, "dict") and flat[1]:
        return all(is_only_local(item[1] if flat[0] == "dict" else item) for item in flat[1])
    return is_local(flat)


def restores_in_place(value: object) -> bool:
    """Returns whether restoring would change this very object, and not put a new one in its place."""
    flat = Flattener(trained=(), lasting={id(value)})(value)
    if not isinstance(flat, tuple):
        return False
    saver = savers.saver_named(flat[0])
    return saver.restores_in_place if saver else flat[0] in _IN_PLACE


@dataclass
class Restorer:
    """Turns a flat value back into an object when called, or raises `CannotRestore`.

    It changes `old` in place where it can, because the script may hold other references to it.
    """

    _classes: dict[str, type] = field(default_factory=dict)

    def __call__(self, flat: Tree, old: Any = None) -> Any:
        if not isinstance(flat, tuple):
            return flat
        kind, contents = flat
        if kind in _VALUES:
            return _VALUES[kind][2](contents)
        match kind:
            case "array in place" if _fits(old, contents):
                old[...] = contents
            case "array" | "array in place":
                return contents.copy()
            case "new":
                return self(contents)
            case "generator" | "random state" | "random":
                return _restore_generator(kind, contents, old)
            case "data frame" if "pandas" in sys.modules:
                return data_frames.put_together(self(contents), old)
            case "enum":
                return self._find(contents[0], lambda found: issubclass(found, enum.Enum))(self(contents[1]))
            case "dict" | "Counter" | "OrderedDict":
                return self._fill_dict(contents, old if isinstance(old, dict) else _MAPPINGS.get(kind, dict)())
            case "defaultdict" if isinstance(old, defaultdict) or contents[0]:
                empty = old if isinstance(old, defaultdict) else defaultdict(_FACTORIES[contents[0]])
                return self._fill_dict(contents[1], empty)
            case "named tuple":
                named = self._find(contents[0], lambda found: issubclass(found, tuple) and hasattr(found, "_fields"))
                return tuple.__new__(named, self._items(contents[1], old))
            case "bounded deque":
                fits = isinstance(old, deque) and old.maxlen == contents[0]
                return self._fill("deque", contents[1], old if fits else deque(maxlen=contents[0]))
            case _ if kind in _COLLECTIONS:
                return self._fill(kind, contents, old)
            case "instance":
                if _name_of(type(old)) != contents[0] or _is_frozen(old):
                    own = self._find(contents[0], _may_make)
                    return self._assign(own.__new__(own), contents[1], old)
                self._assign(old, contents[1], old)
            case _ if saver := savers.saver_named(kind):
                return saver.restore(contents, old)
            case _:
                self._into_existing(kind, contents, old)
        return old

    def _into_existing(self, kind: str, contents: Tree, old: Any) -> None:
        if kind == "state dict" and has_state_dict(old):
            old.load_state_dict(self(contents))
        elif kind == "object" and old is not None:
            self._assign(old, contents, old)
        elif kind != "local" or old is None:
            raise CannotRestore

    def _assign(self, owner: Any, attributes: dict[str, Tree], old: Any) -> Any:
        olds = attributes_of(old) if type(old) is type(owner) else {}
        for name, flat in attributes.items():
            if owner is not old or not is_local(flat):
                restore_attribute(owner, name, self(flat, olds.get(name)))
        return owner

    def _items(self, contents: list[Tree], old: Any) -> list[Any]:
        olds = list(old) if isinstance(old, list | tuple | deque) else []
        # One object may fill many places, as in `[np.zeros(3)] * 4`, but can take only one place's values.
        first = {id(item): index for index, item in reversed(list(enumerate(olds)))}
        olds = [item if first[id(item)] == index or callable(item) else None for index, item in enumerate(olds)]
        return [self(item, olds[index] if index < len(olds) else None) for index, item in enumerate(contents)]

    def _fill(self, kind: str, contents: list[Tree], old: Any) -> Any:
        items = self._items(contents, old)
        if kind in ("tuple", "frozenset") or not isinstance(old, _COLLECTIONS[kind]):
            return _COLLECTIONS[kind](items)
        old.clear()
        (old.update if isinstance(old, set) else old.extend)(items)
        return old

    def _fill_dict(self, pairs: list[list[Tree]], old: dict[Any, Any]) -> dict[Any, Any]:
        keys = [self(key) for key, _ in pairs]
        items = self._items([item for _, item in pairs], [old.get(key) for key in keys])
        old.clear()
        for key, item in zip(keys, items, strict=True):
            old[key] = item
        return old

    def _find(self, name: str, is_allowed: Callable[[Any], bool]) -> Any:
        """Finds a class by its name among all that exist, because it may have been defined in a function.

        If several have the name, the latest counts.
        """
        if not self._classes:
            seen, waiting = {id(object)}, [object]
            for kind in waiting:
                self._classes[_name_of(kind)] = kind
                waiting += (fresh := [child for child in type.__subclasses__(kind) if id(child) not in seen])
                seen.update(map(id, fresh))
        if name not in self._classes or not is_allowed(self._classes[name]):
            raise CannotRestore
        return self._classes[name]


def _fits(old: Any, array: np.ndarray) -> bool:
    return isinstance(old, np.ndarray) and old.flags.writeable and (old.shape, old.dtype) == (array.shape, array.dtype)


def _is_frozen(value: object) -> bool:
    return bool(getattr(getattr(value, "__dataclass_params__", None), "frozen", False))


def _restore_generator(kind: str, state: Tree, old: Any) -> Any:
    if kind == "generator":
        kinds = np.random.BitGenerator.__subclasses__()
        old = old or np.random.Generator(next(k for k in kinds if k.__name__ == state["bit_generator"])())
        old.bit_generator.state = state
    elif kind == "random state":
        old = old or np.random.RandomState()
        old.set_state(state)
    else:
        old = old or random.Random()
        old.setstate(state)
    return old
