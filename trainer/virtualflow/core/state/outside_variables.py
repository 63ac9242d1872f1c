"""Finds the places other than an object's attributes in which its code can keep state."""

import dis
import enum
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from virtualflow.core.own_code import is_own_function, own_file
from virtualflow.core.state.flat_values import attributes_of, has_state_dict, is_own_class
from virtualflow.core.state.savers import is_callback, saver_of

UNSET = object()


@dataclass(frozen=True)
class Place:
    """A global, a variable of an enclosing function, or a class attribute."""

    name: str
    value: Any
    """Its value, or `UNSET` if nothing has been assigned to it yet."""
    key: object
    """An identity that is the same for all code that shares the variable."""
    assign: Callable[[Any], None]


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
                    yield Place(f"{base.__name__}.{name}", value, (base, name), functools.partial(setattr, base, name))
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
    read, written, attribute_names = _names_in(function.__code__)
    names = sorted(written | (read & function.__globals__.keys()))
    used = [_global(name, function.__globals__, name) for name in names]
    used += map(_enclosed, function.__code__.co_freevars, function.__closure__ or ())
    yield from used
    modules = [place.value for place in used if isinstance(place.value, ModuleType)]
    for module in modules:
        members = vars(module) if own_file(module.__name__) else {}
        for name in sorted(attribute_names & members.keys()):
            yield _global(f"{module.__name__}.{name}", members, name)
            modules += [members[name]] if inspect.ismodule(members[name]) and members[name] not in modules else []


def _global(shown: str, members: dict[str, Any], name: str) -> Place:
    return Place(shown, members.get(name, UNSET), (id(members), name), functools.partial(members.__setitem__, name))


def _enclosed(name: str, cell: CellType) -> Place:
    try:
        value = cell.cell_contents
    except ValueError:
        value = UNSET
    return Place(name, value, id(cell), functools.partial(setattr, cell, "cell_contents"))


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
