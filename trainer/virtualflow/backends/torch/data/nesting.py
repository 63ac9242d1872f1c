"""Walks the containers in which examples and batches hold their tensors."""

import copy
import dataclasses
import types
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import numpy as np
import torch

from virtualflow.core.internals.attributes import restore_attribute
from virtualflow.core.state.flat_values import is_own_class

SCALARS = {type(None), bool, int, float, str, bytes}
_OF_NUMPY = {torch.float32, torch.float64, torch.float16, torch.int64, torch.int32, torch.uint8}


def children(value: Any) -> dict[Any, Any] | None:
    """Returns what a container holds, by key, index or attribute name, or None for a leaf.

    A list or tuple of scalars, such as a text's tokens, is a leaf, since walking it would be slow.
    """
    if isinstance(value, torch.Tensor | np.ndarray):
        return None
    if isinstance(value, list | tuple):
        return None if set(map(type, value)) <= SCALARS else dict(enumerate(value))
    if isinstance(value, MutableMapping):
        return dict(value.items())
    kind = type(value)
    is_record = kind is types.SimpleNamespace or dataclasses.is_dataclass(kind) or is_own_class(kind)
    return dict(vars(value)) if is_record and kind.__new__ in _PLAIN and hasattr(value, "__dict__") else None


_PLAIN = object.__new__, types.SimpleNamespace.__new__


def rebuilt(container: Any, contents: dict[Any, Any]) -> Any:
    """Returns a copy of a container, with other contents in the place of its `children`."""
    if type(container) is list:
        return list(contents.values())
    if isinstance(container, tuple):
        is_named = hasattr(container, "_fields")
        return type(container)(*contents.values()) if is_named else type(container)(contents.values())
    result = copy.copy(container)
    if isinstance(result, list):
        result[:] = contents.values()
    elif isinstance(result, MutableMapping):
        for key, item in contents.items():
            result[key] = item
    else:
        for name, item in contents.items():
            restore_attribute(result, name, item)
    return result


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Returns a copy of the containers, with `function` applied to each leaf."""
    if (held := children(value)) is None:
        return function(value)
    return rebuilt(value, {key: mapped(function, item) for key, item in held.items()})


def leaves(value: Any) -> Iterator[Any]:
    if (held := children(value)) is None:
        yield value
    else:
        for item in held.values():
            yield from leaves(item)


def is_dense(leaf: Any) -> bool:
    """Returns whether a leaf is an ordinary tensor, and not a sparse or nested one."""
    return isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not leaf.is_nested


def copy_of_leaf(leaf: Any) -> Any:
    """Returns a copy that its receiver may change. It is contiguous, since strides can change a kernel's bits."""
    if isinstance(leaf, torch.Tensor):
        return leaf.clone(memory_format=torch.contiguous_format) if is_dense(leaf) else leaf.clone()
    return leaf.copy() if isinstance(leaf, np.ndarray | list | dict) else leaf


def bytes_of(tensor: torch.Tensor) -> np.ndarray:
    """Returns a dense tensor's elements as a vector of bytes, which also works for types that NumPy lacks."""
    if tensor.dtype in _OF_NUMPY:
        return np.ascontiguousarray(tensor.numpy(force=True)).reshape(-1).view(np.uint8)
    flat = tensor.detach().cpu().resolve_conj().reshape(-1)
    if flat.stride(0) != 1:
        flat = flat.clone(memory_format=torch.contiguous_format)
    array: np.ndarray = flat.view(torch.uint8).numpy()
    return array


def tensor_from(data: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    """Reverses `bytes_of`. The tensor shares the memory of `data`, which must be writable."""
    return torch.frombuffer(data, dtype=dtype).view(shape) if len(data) else torch.empty(shape, dtype=dtype)


def arrays_in(value: Any) -> Iterator[np.ndarray]:
    """Yields the values as arrays, for a checksum. Objects that hold no plain values are left out."""
    for leaf in leaves(value):
        if isinstance(leaf, torch.Tensor):
            yield from [bytes_of(leaf)] if is_dense(leaf) else ()
        elif type(leaf) in SCALARS or isinstance(leaf, list | tuple):
            yield np.array(leaf, object)
        elif hasattr(leaf, "__array_interface__"):
            yield np.asarray(leaf)
