"""Finds the places other than an object's attributes in which its code can keep state."""

import dis
import enum
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Set
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from virtualflow.core.own_code import is_own_function, own_file
from virtualflow.core.state.flat_values import attributes_of, has_state_dict, is_own_class
from virtualflow.core.state.savers import is_callback, saver_of

UNSET = object()
_MOST_ITEMS = 64
"""A longer collection is taken to hold data, and is not searched."""


@dataclass(frozen=True)
class Place:
    """A global, a variable of an enclosing function, or a class attribute."""

    name: str
    read: Callable[[], Any]
    key: tuple[object, str]
    """What holds the variable, and its name there. It is the same for all code that shares the variable."""
    assign: Callable[[Any], None]

    @property
    def value(self) -> Any:
        """Its value, or `UNSET` if nothing has been assigned to it yet."""
        return self.read()


class Reach:
    """All that some code can get at, through the script's own functions, classes, objects and short collections."""

    def __init__(self, roots: Iterable[Any], written: Set[str] = set(), attribute_names: Set[str] = set()) -> None:
        """A root is a `Place` or any value. The sets are those names that the code itself writes or takes."""
        self.places: dict[str, Place] = {}
        self.values: dict[int, tuple[str, Any]] = {}
        """Each object by its id, with the name of the variable through which it was first reached."""
        self.written, self.attribute_names = set(written), set(attribute_names)
        self._named_by_code = attribute_names
        waiting, keys = [("", root) for root in roots], set()
        for name, found in waiting:
            if type(found) is Place:
                if found.key in keys:
                    continue
                keys.add(found.key)
                name = found.name
                while name in self.places:
                    name += " (another)"
                if not isinstance(found.key[0], type) or _is_data(found.value):
                    self.places[name] = found
                found = found.value
            if id(found) not in self.values:
                self.values[id(found)] = name, found
                waiting += self._within(name, found)

    def attribute_names_outside(self, *kinds: type) -> set[str]:
        """Returns the `attribute_names` without those that only the methods of such classes take."""
        values = [value for _, value in self.values.values()]
        classes = [each for each in values if issubclass(type(each), type) and issubclass(each, kinds)]
        methods = {id(member) for each in classes for base in each.__mro__ for member in vars(base).values()}
        functions = [each for each in values if type(each) is FunctionType and id(each) not in methods]
        names = (_names_in(each.__code__)[2] for each in functions if is_own_function(each))
        return set(self._named_by_code).union(*names)

    def _within(self, name: str, holder: Any) -> list[tuple[str, Any]]:
        kind = type(holder)
        if kind is FunctionType and is_own_function(holder):
            self.written |= _names_in(holder.__code__)[1]
            self.attribute_names |= _names_in(holder.__code__)[2]
        if issubclass(kind, dict | list | tuple):
            items = holder.items() if issubclass(kind, dict) else enumerate(holder)
            keyed = (
                [(key, item) for key, item in items if type(key) in (int, str)] if len(holder) <= _MOST_ITEMS else []
            )
            return [(f"{name}.{key}", item) for key, item in keyed]
        if kind is functools.partial:
            return [(name, each) for each in (holder.func, *holder.args, *holder.keywords.values())]
        if kind is MethodType:
            return [(name, holder.__func__), (name, holder.__self__)]
        if kind is FunctionType and hasattr(holder, "__wrapped__"):
            return [(name, each) for each in (holder.__wrapped__, *_reached_from(holder))]
        if kind is SimpleNamespace or (is_own_class(kind) and not issubclass(kind, type) and not _is_closed(holder)):
            return [(name, kind), *((f"{name}.{key}", value) for key, value in attributes_of(holder).items())]
        return [(name, each) for each in _reached_from(holder)]


def places_of(owner: object) -> dict[str, Place]:
    """Returns the places that the owner's code uses, by name.

    It starts from the owner's methods and attributes, and follows the script's own functions, classes and modules.
    """
    waiting: list[Any] = [owner]
    seen, keys = {id(owner): owner}, set()
    places: dict[str, Place] = {}
    for holder in waiting:
        for found in _reached_from(holder):
            value = found.value if isinstance(found, Place) else found
            if isinstance(found, Place) and found.key not in keys and _is_data(value):
                keys.add(found.key)
                name = found.name
                while name in places:
                    name += " (another)"
                places[name] = found
            if id(value) not in seen and not has_state_dict(value):
                waiting.append(seen.setdefault(id(value), value))
    return places


def outside_variables(owner: object) -> Iterator[tuple[str, Any]]:
    """Yields the name and value of each of the owner's places that has a value."""
    return ((name, place.value) for name, place in places_of(owner).items() if place.value is not UNSET)


def _is_data(value: object) -> bool:
    is_code = callable(value) or inspect.ismodule(value) or hasattr(type(value), "__get__")
    return not (is_code or is_callback(value))


def _is_closed(value: object) -> bool:
    """Returns whether the value's saver keeps searches out of its attributes, as that of a model does."""
    saver = saver_of(value)
    return saver is not None and saver.searched(value) is not None


def _reached_from(holder: Any) -> Iterator[Any]:
    """Yields a `Place` for each outside variable, and anything else as it is."""
    kind = type(holder)
    if kind is FunctionType:
        yield from places_used_by(holder) if is_own_function(holder) else ()
    elif issubclass(kind, type):
        for base in filter(is_own_class, holder.__mro__):
            for name, value in vars(base).items():
                if name.startswith(("__", "_abc_")) or issubclass(base, enum.Enum):
                    yield value
                else:
                    read, assign = (
                        functools.partial(vars(base).get, name, UNSET),
                        functools.partial(setattr, base, name),
                    )
                    yield Place(f"{base.__name__}.{name}", read, (base, name), assign)
    elif issubclass(kind, staticmethod | classmethod) or inspect.ismethod(holder):
        yield holder.__func__
    elif issubclass(kind, functools.partial):
        yield holder.func
    elif is_callback(holder) or (is_own_class(kind) and not _is_closed(holder)):
        yield from (kind, *attributes_of(holder).values())


def variables_used_by(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Yields the name and value of each global and enclosing variable that this one function uses."""
    return ((place.name, place.value) for place in places_used_by(function) if place.value is not UNSET)


def places_used_by(function: FunctionType) -> Iterator[Place]:
    """Yields each global and enclosing variable that this one function uses."""
    enclosed = map(_enclosed, function.__code__.co_freevars, function.__closure__ or ())
    return places_named(function.__globals__, *_names_in(function.__code__), enclosed)


def places_named(
    namespace: dict[str, Any], read: Set[str], written: Set[str], attribute_names: Set[str], others: Iterable[Place]
) -> Iterator[Place]:
    """Yields the globals that code uses by these names, its `others`, and what it takes from the script's modules."""
    used = [_global(name, namespace, name) for name in sorted(written | (read & namespace.keys()))]
    used += others
    modules = [place.value for place in used if isinstance(place.value, ModuleType)]
    yield from used
    for module in modules:
        members = vars(module) if own_file(module.__name__) else {}
        for name in sorted(attribute_names & members.keys()):
            yield _global(f"{module.__name__}.{name}", members, name)
            modules += [members[name]] if inspect.ismodule(members[name]) and members[name] not in modules else []


def _global(shown: str, members: dict[str, Any], name: str) -> Place:
    read, assign = functools.partial(members.get, name, UNSET), functools.partial(members.__setitem__, name)
    return Place(shown, read, (id(members), name), assign)


def _enclosed(name: str, cell: CellType) -> Place:
    def read() -> Any:
        try:
            return cell.cell_contents
        except ValueError:
            return UNSET

    return Place(name, read, (id(cell), ""), functools.partial(setattr, cell, "cell_contents"))


@functools.cache
def _names_in(code: CodeType) -> tuple[set[str], set[str], set[str]]:
    """Returns the globals that the code reads, those that it writes, and all its names. Nested functions count."""
    instructions = list(dis.get_instructions(code))
    read, written = ({i.argval for i in instructions if i.opname == f"{way}_GLOBAL"} for way in ("LOAD", "STORE"))
    names = read, written, set(code.co_names)
    for inner in filter(inspect.iscode, code.co_consts):
        for ours, theirs in zip(names, _names_in(inner), strict=True):
            ours |= theirs
    return names
