"""Replaces an attribute for a while. Only this package does that, behind functions that say what they replace."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Writes to the `__dict__` of one object or module, so that Keras's `__setattr__` does not track the value."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


@contextmanager
def method_wrapped(owner: type, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """For all instances and threads, runs `wrapper(bound method, *arguments, **options)` in place of a method."""
    method = vars(owner)[name]

    def wrapped(self: object, /, *arguments: Any, **options: Any) -> Any:
        return wrapper(method.__get__(self), *arguments, **options)

    setattr(owner, name, wrapped)
    try:
        yield
    finally:
        setattr(owner, name, method)
