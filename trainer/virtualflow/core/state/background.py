"""Finds what other threads change by themselves, as an experiment logger's does. That is no training state.

It goes by what each thread was started on, because watching for a change would be a race.
"""

import contextlib
import dis
import functools
import threading
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any

from virtualflow.core.own_code import is_own_function, own_file

_DEPTH = 3
"""A library's object may hold its thread through so many attributes."""
_assigned: dict[type, set[str]] = {}
"""It outlasts the threads, so that the end of one does not look like a change."""


class Background:
    """The work of the threads that run now, apart from the caller's."""

    def __init__(self) -> None:
        self._served: set[int] = set()
        for thread in set(threading.enumerate()) - {threading.current_thread()}:
            for function, value in _work_of(thread):
                if is_own_function(function):
                    kind: type = type(value)
                    _assigned.setdefault(kind, set()).update(_assigned_by(function.__code__, kind))
                elif thread.daemon and _package_of(function) == _package_of(type(value)):
                    self._served.add(id(value))

    def serves(self, value: object) -> bool:
        """Returns whether this is a library's object on which that library runs a daemon thread."""
        return id(value) in self._served

    def owns(self, value: object, depth: int = _DEPTH) -> bool:
        """Returns whether this is a library's object that is or holds a thread, or an object that one `serves`."""
        kind = type(value)
        if not kind.__dictoffset__ or kind.__module__ in ("builtins", "types", "argparse", "__main__"):
            return False
        if own_file(kind.__module__):
            return False
        if issubclass(kind, threading.Thread) or self.serves(value):
            return True
        return depth > 0 and any(self.owns(each, depth - 1) for each in list(getattr(value, "__dict__", {}).values()))

    def assigns(self, kind: type) -> set[str]:
        """Returns the attributes of a class's objects that the script's own threads assign."""
        return _assigned.get(kind, set())


def _work_of(thread: threading.Thread) -> Iterator[tuple[FunctionType, Any]]:
    """Yields each function that the thread was started with, together with each object that it was given."""
    held = list(vars(thread).values())
    arguments = [item for each in held if type(each) is tuple for item in each]
    for each in thread.run, *held:
        if type(each) is MethodType and type(each.__func__) is FunctionType:
            yield each.__func__, each.__self__
        elif type(each) is FunctionType:
            yield from ((each, value) for value in (*arguments, *_enclosed_by(each)))


def _enclosed_by(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # Nothing has been assigned to it yet.
            yield cell.cell_contents


def _package_of(member: FunctionType | type) -> str:
    return str(member.__module__).split(".")[0]


@functools.lru_cache(256)
def _assigned_by(code: CodeType, kind: type) -> set[str]:
    """Returns the attributes that code assigns, itself or through the class's methods."""
    codes = [code]
    for caller in codes:
        methods = (getattr(kind, name, None) for name in caller.co_names)
        codes += [each.__code__ for each in methods if type(each) is FunctionType and each.__code__ not in codes]
    return {step.argval for each in codes for step in dis.get_instructions(each) if step.opname == "STORE_ATTR"}
