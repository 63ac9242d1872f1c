"""Turns examples into values that can be sent to other workers. Nothing that comes from a peer is unpickled."""

from typing import Any

import numpy as np
import torch

from virtualflow.backends.torch.data.nesting import SCALARS, bytes_of, is_dense, tensor_from
from virtualflow.core.codec import Tree


class _Unpackable(Exception):
    pass


def pack(examples: list[Any]) -> Tree:
    """Returns None if an example holds anything but tensors, arrays, scalars, lists, tuples and dicts."""
    try:
        return _pack(examples)
    except _Unpackable:
        return None


def _pack(value: Any) -> Tree:
    kind = type(value)
    if kind in SCALARS:
        return value
    if kind is torch.Tensor and is_dense(value) and value.is_cpu and not value.requires_grad:
        return "tensor", bytes_of(value), str(value.dtype).removeprefix("torch."), tuple(value.shape)
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufc":
        return "array", value
    if kind is list and set(map(type, value)) == {int} and (array := np.array(value)).dtype == np.int64:
        return "integers", array
    if kind is list or kind is tuple:
        return kind.__name__, list(map(_pack, value))
    if kind is dict:
        return "dict", list(map(_pack, value)), list(map(_pack, value.values()))
    raise _Unpackable


def unpack(packed: Tree) -> Any:
    match packed:
        case "tensor", data, dtype, shape:
            return tensor_from(data.copy(), getattr(torch, dtype), shape)
        case "array", array:
            return array.copy()
        case "integers", array:
            return array.tolist()
        case "list", items:
            return list(map(unpack, items))
        case "tuple", items:
            return tuple(map(unpack, items))
        case "dict", keys, items:
            return dict(zip(map(unpack, keys), map(unpack, items), strict=True))
    return packed
