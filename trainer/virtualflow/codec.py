"""Trees of plain values and arrays as JSON plus raw buffers, for the wire and for checkpoints. Nothing is pickled."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

Buffer = bytes | bytearray | memoryview

Tree = Any
"""None, bools, ints, floats, strings, bytes, and NumPy arrays and scalars, nested in lists, tuples and dicts."""


def encode(tree: Tree) -> tuple[Any, list[memoryview]]:
    """Returns a JSON value, and the buffers that it refers to by index. Arrays are not copied."""
    buffers: list[memoryview] = []
    return _outline(tree, buffers), buffers


# Not a closure: one that calls itself is a reference cycle, and keeps a whole state until a rare full collection.
def _outline(value: Any, buffers: list[memoryview]) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        if array.dtype.kind == "O":
            return {"objects": _outline(array.ravel().tolist(), buffers), "shape": list(array.shape)}
        if array.dtype.names:
            raise TypeError(f"A structured array ({array.dtype}) cannot be part of the training state.")
        buffers.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        # Types from outside NumPy, such as bfloat16, are known by name only.
        dtype = array.dtype.name if array.dtype.isbuiltin == 2 else array.dtype.str
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return {kind: len(buffers) - 1, "dtype": dtype, "shape": list(array.shape)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, bytes):
        buffers.append(memoryview(value))
        return {"bytes": len(buffers) - 1}
    if isinstance(value, list):
        return [_outline(item, buffers) for item in value]
    if isinstance(value, tuple):
        return {"tuple": [_outline(item, buffers) for item in value]}
    if isinstance(value, dict):
        return {"dict": [[_outline(key, buffers), _outline(item, buffers)] for key, item in value.items()]}
    raise TypeError(f"A {type(value).__name__} cannot be part of the training state. Use plain values or arrays.")


def decode(outline: Any, buffers: Sequence[Buffer]) -> Any:
    if isinstance(outline, list):
        return [decode(item, buffers) for item in outline]
    if not isinstance(outline, dict):
        return outline
    if "dict" in outline:
        return {decode(key, buffers): decode(item, buffers) for key, item in outline["dict"]}
    if "tuple" in outline:
        return tuple(decode(item, buffers) for item in outline["tuple"])
    if "bytes" in outline:
        return bytes(buffers[outline["bytes"]])
    if "objects" in outline:
        return np.fromiter(decode(outline["objects"], buffers), object).reshape(outline["shape"])
    index = outline["array"] if "array" in outline else outline["scalar"]
    array = np.frombuffer(buffers[index], np.dtype(outline["dtype"])).reshape(outline["shape"])
    return array if "array" in outline else array[()]


def to_frames(tree: Tree) -> list[Buffer]:
    outline, buffers = encode(tree)
    return [json.dumps(outline).encode(), *buffers]


def from_frames(frames: Sequence[Buffer]) -> Any:
    return decode(json.loads(bytes(frames[0])), frames[1:])


def to_bytes(tree: Tree) -> bytearray:
    frames = to_frames(tree)
    sizes = np.array([len(frames), *map(len, frames)], "<i8")
    return bytearray().join([sizes.tobytes(), *frames])


def from_bytes(data: Buffer) -> Any:
    """The inverse of `to_bytes`. Padding at the end is ignored."""
    count = int(np.frombuffer(data, "<i8", 1)[0])
    ends = np.cumsum([8 * (count + 1), *np.frombuffer(data, "<i8", count, 8)])
    return from_frames([memoryview(data)[ends[index] : ends[index + 1]] for index in range(count)])


def size(tree: Tree) -> int:
    return sum(map(len, to_frames(tree)))


def checksum(tree: Tree) -> str:
    digest = hashlib.sha256()
    for frame in to_frames(tree):
        digest.update(frame)
    return digest.hexdigest()
