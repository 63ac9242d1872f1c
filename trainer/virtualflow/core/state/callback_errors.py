"""Saving an exception from a callback as plain values, so that a worker that skips the call can raise it too."""

from typing import Any

import numpy as np

from virtualflow.core.codec import Tree


def _name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _plain(value: Any) -> Tree:
    if type(value) is dict:
        return {_plain(key): _plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    is_numeric = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc"
    return value if is_numeric or value is None or type(value) in (bool, int, float, str, bytes) else str(value)


def describe_error(error: Exception) -> Tree:
    """Returns a description that can be saved. Arguments and attributes that are not plain values become their text."""
    classes = [_name_of(kind) for kind in type(error).__mro__]
    return {"classes": classes, "arguments": _plain(error.args), "attributes": _plain(vars(error))}


def _class_of(described: Tree) -> type[Exception]:
    """Returns the error's class, or its nearest base that exists. Of two classes with one name, it takes the newer."""
    kinds: list[type[Exception]] = [Exception]
    for kind in kinds:
        kinds += kind.__subclasses__()
    by_name = {_name_of(kind): kind for kind in kinds}
    return next(by_name[name] for name in described["classes"] if name in by_name)


def rebuild_error(described: Tree) -> Exception:
    """Makes the error again without calling its constructor, which need not take the arguments that it passes on."""
    kind = _class_of(described)
    error = kind.__new__(kind, *described["arguments"])
    error.args = described["arguments"]
    error.__setstate__(described["attributes"])
    return error
