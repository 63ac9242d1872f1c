"""Replacing an attribute for a while. Only this package does that, behind functions that say what they replace."""

from collections.abc import Iterator
from contextlib import contextmanager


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
