"""Writes attributes of the script's objects without running any of their code.

An attachment is a value of ours that is kept on a script's model, optimizer, variable or callback, and ends with it.
Keras does not track it, because it tracks only what passes through `__setattr__`. But when Keras saves a model it
searches the attributes for Keras objects, lists, tuples, sets and dicts, so a value attached to a model must be none of
those.
"""

import inspect
from typing import Any

_PREFIX = "_virtualflow_"


def attach(owner: object, name: str, value: object) -> None:
    vars(owner)[_PREFIX + name] = value


def attached(owner: object, name: str, default: Any = None) -> Any:
    return vars(owner).get(_PREFIX + name, default)


def attached_or_set(owner: object, name: str, value: Any) -> Any:
    """Attaches `value` unless the name is taken, in one step that is safe between threads."""
    return vars(owner).setdefault(_PREFIX + name, value)


def detach(owner: object, name: str) -> None:
    vars(owner).pop(_PREFIX + name, None)


def is_attachment(attribute: str) -> bool:
    return attribute.startswith(_PREFIX)


def restore_attribute(owner: object, name: str, value: object) -> None:
    """Sets an attribute or a slot directly, so that no `__setattr__` or property of the owner's class sees it."""
    if inspect.ismemberdescriptor(slot := getattr(type(owner), name, None)):
        slot.__set__(owner, value)
    else:
        vars(owner)[name] = value
