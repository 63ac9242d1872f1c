"""Encodes nested values and arrays as JSON plus raw buffers, for the wire and for checkpoints, without pickle."""

import json
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xxhash

Buffer = bytes | bytearray | memoryview

Tree = Any
"""A tree nests lists, tuples and dicts. Its leaves are None, numbers, strings, bytes, NumPy values and `Frozen`."""
Path = tuple[Any, ...]
"""The keys and indexes that lead to a leaf."""


@dataclass(frozen=True, eq=False)
class Frozen:
    """An array that training does not change, so that it needs to be sent and stored only once.

    With `fetch` it is encoded like any array. Without, it is only a name, which `filled_in` turns back into the array.
    """

    name: str
    """The `checksum` of the array."""
    shape: tuple[int, ...]
    fetch: Callable[[], np.ndarray] | None

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        assert self.fetch, f"the frozen array {self.name} was not filled in"
        return np.asarray(self.fetch(), dtype)


def encode(tree: Tree) -> tuple[Any, list[memoryview]]:
    """Returns a JSON value, called the outline, and the buffers that it refers to by index. Arrays are not copied."""
    buffers: list[memoryview] = []
    return _outline(tree, buffers), buffers


# A closure that called itself would be a reference cycle, and keep a whole state alive until a full collection.
def _outline(value: Any, buffers: list[memoryview]) -> Any:
    if isinstance(value, Frozen):
        return _outline(value.fetch(), buffers) if value.fetch else {"frozen": value.name, "shape": list(value.shape)}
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


def decode(outline: Any, buffers: Sequence[Buffer] | None) -> Any:
    """Reverses `encode`. Without buffers, arrays and bytes become None."""
    if isinstance(outline, list):
        return [decode(item, buffers) for item in outline]
    if not isinstance(outline, dict):
        return outline
    if "dict" in outline:
        return {decode(key, buffers): decode(item, buffers) for key, item in outline["dict"]}
    if "tuple" in outline:
        return tuple(decode(item, buffers) for item in outline["tuple"])
    if "frozen" in outline:
        return Frozen(outline["frozen"], tuple(outline["shape"]), None)
    if buffers is None:
        return None
    if "bytes" in outline:
        return bytes(buffers[outline["bytes"]])
    if "objects" in outline:
        return np.fromiter(decode(outline["objects"], buffers), object).reshape(outline["shape"])
    index = outline["array"] if "array" in outline else outline["scalar"]
    array = np.frombuffer(buffers[index], np.dtype(outline["dtype"])).reshape(outline["shape"])
    return array if "array" in outline else array[()]


def to_frames(tree: Tree) -> list[Buffer]:
    """Returns the outline as JSON text, followed by the buffers."""
    outline, buffers = encode(tree)
    return [json.dumps(outline).encode(), *buffers]


def from_frames(frames: Sequence[Buffer]) -> Any:
    return decode(json.loads(bytes(frames[0])), frames[1:])


def to_bytes(tree: Tree) -> bytearray:
    """Joins the frames into one buffer, which begins with their number and their sizes."""
    frames = to_frames(tree)
    sizes = np.array([len(frames), *map(len, frames)], "<i8")
    return bytearray().join([sizes.tobytes(), *frames])


def from_bytes(data: Buffer) -> Any:
    """Reverses `to_bytes`, and ignores any padding at the end."""
    count = int(np.frombuffer(data, "<i8", 1)[0])
    ends = np.cumsum([8 * (count + 1), *np.frombuffer(data, "<i8", count, 8)])
    return from_frames([memoryview(data)[ends[index] : ends[index + 1]] for index in range(count)])


def size(tree: Tree) -> int:
    """Returns the number of bytes in the encoded tree, leaving out its frozen arrays."""
    return sum(map(len, to_frames(by_name(tree))))


def checksum(tree: Tree) -> str:
    """Returns a fast hash that reveals accidental differences. It would not stand up to an attacker."""
    digest = xxhash.xxh3_128()
    for frame in to_frames(by_name(tree)):
        digest.update(frame)
    return digest.hexdigest()


def leaves(tree: Tree, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yields each leaf with its path. Dicts keep their own order, on which checksums depend."""
    if isinstance(tree, dict | list | tuple):
        for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from leaves(item, (*path, key))
    else:
        yield path, tree


def replaced(tree: Tree, changes: Mapping[Path, Any]) -> Tree:
    """Returns the tree with new values at these paths. Only the containers on the way to a change are copied."""
    if not changes or () in changes:
        return changes.get((), tree)
    below: dict[Any, dict[Path, Any]] = {}
    for (key, *rest), value in changes.items():
        below.setdefault(key, {})[tuple(rest)] = value
    copy: Any = dict(tree) if isinstance(tree, dict) else list(tree)
    for key, inner in below.items():
        copy[key] = replaced(tree[key], inner)
    return tuple(copy) if isinstance(tree, tuple) else copy


def frozen_in(tree: Tree) -> dict[str, Frozen]:
    """Returns the tree's frozen arrays by name."""
    return {leaf.name: leaf for _, leaf in leaves(tree) if isinstance(leaf, Frozen)}


def by_name(tree: Tree, known: Container[str] | None = None) -> Tree:
    """Replaces the frozen arrays whose names are `known`, or by default all of them, with their names alone."""
    frozen = ((path, leaf) for path, leaf in leaves(tree) if isinstance(leaf, Frozen))
    return replaced(tree, {p: replace(leaf, fetch=None) for p, leaf in frozen if known is None or leaf.name in known})


def filled_in(tree: Tree, known: Mapping[str, Frozen]) -> Tree:
    """Reverses `by_name`, taking each array from `known`."""
    names = ((path, leaf.name) for path, leaf in leaves(tree) if isinstance(leaf, Frozen) and not leaf.fetch)
    return replaced(tree, {path: known[name] for path, name in names})
