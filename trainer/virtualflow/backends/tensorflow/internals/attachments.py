"""Values of ours that live on a script's model, optimizer, variable or callback, and end with it.

Assumes that Keras tracks only what passes through `__setattr__`. When it saves a model it also searches the attributes
for Keras objects, lists, tuples, sets and dicts, so a value attached to a model must be none of those.
"""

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
