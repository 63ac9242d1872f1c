"""Where an object's code can keep state, other than in the object's attributes."""

import contextlib
import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import keras

from virtualflow.objects.flat_values import attributes_of, has_state_dict, is_own_class
from virtualflow.own_code import is_own_function, own_file


def outside_variables(owner: object) -> Iterator[tuple[str, Any]]:
    """Globals, variables of enclosing functions and class attributes, by name.

    It follows the script's own functions, classes and modules, from the owner's methods and attributes.
    """
    waiting: list[Any] = [owner]
    seen = {id(owner): owner}
    for holder in waiting:
        for name, value in _reached_from(holder):
            if name and not (callable(value) or _is_code(value) or isinstance(value, keras.callbacks.Callback)):
                yield name, value
            if id(value) not in seen and not has_state_dict(value):
                waiting.append(seen.setdefault(id(value), value))


def _is_code(value: object) -> bool:
    return inspect.ismodule(value) or hasattr(type(value), "__get__")


def _reached_from(holder: Any) -> Iterator[tuple[str | None, Any]]:
    """Only what is an outside variable has a name."""
    kind = type(holder)
    if kind is FunctionType:
        yield from variables_used_by(holder) if is_own_function(holder) else ()
    elif issubclass(kind, type):
        for base in filter(is_own_class, holder.__mro__):
            for name, value in vars(base).items():
                is_internal = name.startswith(("__", "_abc_"))
                yield None if is_internal else f"{base.__name__}.{name}", value
    elif issubclass(kind, staticmethod | classmethod) or inspect.ismethod(holder):
        yield None, holder.__func__
    elif issubclass(kind, functools.partial):
        yield None, holder.func
    elif issubclass(kind, keras.callbacks.Callback) or (is_own_class(kind) and not issubclass(kind, keras.Layer)):
        yield from ((None, value) for value in (kind, *attributes_of(holder).values()))


def variables_used_by(function: FunctionType) -> Iterator[tuple[str, Any]]:
    global_names, attribute_names = _names_in(function.__code__)
    used = {name: function.__globals__[name] for name in global_names if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It has not been assigned yet.
            used[name] = cell.cell_contents
    yield from used.items()
    modules = [value for value in used.values() if isinstance(value, ModuleType)]
    for module in modules:
        members = vars(module) if own_file(module.__name__) else {}
        for name in filter(members.__contains__, attribute_names):
            yield f"{module.__name__}.{name}", members[name]
            modules += [members[name]] if inspect.ismodule(members[name]) and members[name] not in modules else []


@functools.cache
def _names_in(code: CodeType) -> tuple[list[str], list[str]]:
    """Its globals and all its other names, with those of the functions and comprehensions in it."""
    global_names = {each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")}
    names = set(code.co_names)
    for inner in filter(inspect.iscode, code.co_consts):
        global_names.update(_names_in(inner)[0])
        names.update(_names_in(inner)[1])
    return sorted(global_names), sorted(names)
