"""The state of a callback: those of its attributes that have changed since a `vf` call first saw it."""

import random
from collections import deque
from collections.abc import Container
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from virtualflow import codec
from virtualflow.codec import Tree
from virtualflow.compat.attachments import attach, attached, is_attachment
from virtualflow.compat.keras_callbacks import PER_WORKER_ATTRIBUTES, restore_attribute

_DATA_BYTES = 1 << 20
_COLLECTIONS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset, "deque": deque}
_NOT_STATE = keras.Layer, keras.Optimizer, keras.Metric, keras.utils.PyDataset
_LIBRARIES = ("keras", "tensorflow", "threading", "logging", "_io", "builtins", "pathlib", "virtualflow")


class _LocalError(Exception):
    """The value belongs to this process, as a file or a model does."""


def _flatten(value: Any, depth: int = 0) -> Tree:
    """Plain values stand for themselves. Anything else becomes a pair of a kind and its contents."""
    if value is None or isinstance(value, bool | int | float | str | bytes | np.generic):
        return value
    if depth > 8:
        raise _LocalError
    if isinstance(value, np.ndarray) and value.dtype.kind not in "OV":
        return "array", value.copy()
    if isinstance(value, keras.Variable | tf.Variable):
        return "variable", np.asarray(value.numpy())
    if isinstance(value, tf.Tensor):
        return "tensor", np.asarray(value.numpy())
    if isinstance(value, dict):
        return "dict", [[_flatten(key, depth + 1), _flatten(item, depth + 1)] for key, item in value.items()]
    for kind, collection in _COLLECTIONS.items():
        if isinstance(value, collection):
            return kind, [_flatten(item, depth + 1) for item in value]
    if isinstance(value, np.random.Generator):
        return "generator", value.bit_generator.state
    if isinstance(value, np.random.RandomState):
        return "random state", value.get_state()
    if isinstance(value, random.Random):
        return "random", value.getstate()
    foreign = type(value).__module__.split(".")[0] in _LIBRARIES or isinstance(value, _NOT_STATE)
    if depth < 2 and hasattr(value, "__dict__") and (isinstance(value, keras.callbacks.Callback) or not foreign):
        return "object", _attributes(value, depth + 1)
    raise _LocalError


def _attributes(owner: Any, depth: int = 0, skipped: Container[str] = ()) -> dict[str, Tree]:
    flat = {}
    for name, value in vars(owner).items():
        try:
            if not (name in PER_WORKER_ATTRIBUTES or is_attachment(name) or name in skipped):
                flat[name] = _flatten(value, depth)
        except _LocalError:
            continue
    return flat


def _restore(flat: Tree, old: Any = None) -> Any:
    """Changes `old` in place where it can, since the script may hold it too."""
    if not isinstance(flat, tuple):
        return flat
    kind, contents = flat
    if kind == "variable" and hasattr(old, "assign"):
        old.assign(contents)
    elif kind in ("variable", "tensor"):
        return tf.Variable(contents) if kind == "variable" else tf.constant(contents)
    elif kind == "array":
        return contents.copy()
    elif kind == "dict":
        old = old if isinstance(old, dict) else {}
        items = {_restore(key): _restore(item, old.get(_restore(key))) for key, item in contents}
        old.clear()
        old.update(items)
    elif kind in _COLLECTIONS:
        return _refill(kind, contents, old)
    elif kind == "generator":
        old = old or np.random.default_rng()
        old.bit_generator.state = contents
    elif kind == "random state":
        old = old or np.random.RandomState()
        old.set_state(contents)
    elif kind == "random":
        old = old or random.Random()
        old.setstate(contents)
    elif old is not None:
        _assign(old, contents)
    return old


def _refill(kind: str, contents: list[Tree], old: Any) -> Any:
    olds = list(old) if isinstance(old, list | tuple) else []
    items = [_restore(item, olds[index] if index < len(olds) else None) for index, item in enumerate(contents)]
    if not isinstance(old, list | deque | set):
        return _COLLECTIONS[kind](items)
    old.clear()
    (old.update if isinstance(old, set) else old.extend)(items)
    return old


class _FirstSeen:
    """A callback's attributes before training, against which changes are found."""

    def __init__(self, owner: Any) -> None:
        # Large arrays are taken for data that the callback only reads, until it replaces them.
        self.data = {n: v for n, v in vars(owner).items() if isinstance(v, np.ndarray) and v.nbytes > _DATA_BYTES}
        self.values = self.now(owner)
        self.checksums = {name: codec.checksum(flat) for name, flat in self.values.items()}

    def now(self, owner: Any) -> dict[str, Tree]:
        return _attributes(owner, skipped=[name for name, data in self.data.items() if vars(owner).get(name) is data])


def watch_attributes(owner: Any) -> None:
    if attached(owner, "first_seen") is None:
        attach(owner, "first_seen", _FirstSeen(owner))


def save_attributes(owner: Any) -> dict[str, Tree]:
    """Unchanged attributes stay behind: they may be large, like validation data, or this worker's own, like a path."""
    seen = attached(owner, "first_seen")
    return {name: flat for name, flat in seen.now(owner).items() if codec.checksum(flat) != seen.checksums.get(name)}


def load_attributes(owner: Any, saved: dict[str, Tree]) -> None:
    first = attached(owner, "first_seen").values
    _assign(owner, {name: first[name] for name in save_attributes(owner) if name in first} | saved)


def _assign(owner: Any, attributes: dict[str, Tree]) -> None:
    for name, flat in attributes.items():
        restore_attribute(owner, name, _restore(flat, vars(owner).get(name)))
