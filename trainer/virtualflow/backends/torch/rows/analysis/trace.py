"""The record of one run of a function, and the comparison of two runs with different numbers of rows."""

import math
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, NamedTuple

import torch

SEVERAL = -1
"""The `axis` of a tensor whose shape depends on the number of rows in another way than through one axis."""


@dataclass(frozen=True)
class Ref:
    """A tensor, without its values. Tensors and their storages are numbered in the order of their first use."""

    number: int
    storage: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool
    axis: int | None = None
    """The axis that doubles with the rows, which `merge` finds."""


@dataclass(frozen=True)
class Sized:
    """A Python number that changes with the number of rows."""

    value: float
    power: int | None
    """1 if it is proportional to the rows, and -1 if it is inversely so."""


@dataclass
class Op:
    """An ATen operation, a public function that is taken as one, or a look at a tensor from Python."""

    name: str
    args: dict[str, Any]
    outputs: list[Ref] = field(default_factory=list)
    written: list[Ref] = field(default_factory=list)
    tags: frozenset[str] = frozenset()


@dataclass
class Call:
    """A call of one of PyTorch's public functions, with the operations that it has run."""

    name: str
    place: str
    line: str
    """The script's own innermost line."""
    args: list[Any]
    """The positional arguments."""
    compiled: bool = False
    has_own_backward: bool = False
    in_backward: bool = False
    """Whether a custom function's backward pass has made the call."""
    is_shortcut: bool = False
    ops: list[Op] = field(default_factory=list)
    outputs: list[Ref] = field(default_factory=list)


class Comparison(NamedTuple):
    """A place at which a length is compared with a number."""

    place: str
    line: str
    is_own: bool
    """Whether the script's own code makes it, and not a library's."""


@dataclass
class Trace:
    """All that a run of the function has done with tensors."""

    inputs: list[Ref] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    loss: Any = None
    buffers: dict[int, bool] = field(default_factory=dict)
    """The storages of the state's buffers, each with whether it is small enough for every node to have a copy."""
    outside: set[int] = field(default_factory=set)
    """The storages that the run has used but not made."""
    kept: set[int] = field(default_factory=set)
    """The storages that the run has made, and that have outlived it."""
    flags: set[str] = field(default_factory=set)
    comparisons: dict[Comparison, list[float]] = field(default_factory=dict)
    """The difference between the two sides of each, in each run that has made it."""


class Differs(Exception):
    """The function does other things when it has more rows."""

    def __init__(self, call: Call | None = None) -> None:
        self.call = call


def merge(first: Trace, second: Trace) -> Trace:
    """Returns the first trace, with all that the second has twice as much of marked as counting rows."""
    calls = []
    for one, other in zip(first.calls, second.calls, strict=False):
        try:
            calls.append(_merge(one, other))
        except Differs:
            raise Differs(other) from None
    if len(first.calls) != len(second.calls):
        raise Differs(max(first.calls, second.calls, key=len)[len(calls)])
    inputs, loss = _merge([first.inputs, first.loss], [second.inputs, second.loss])
    compared = {place: its + second.comparisons.get(place, its) for place, its in first.comparisons.items()}
    return replace(
        second, inputs=inputs, calls=calls, loss=loss, flags=first.flags & second.flags, comparisons=compared
    )


def _merge(one: Any, other: Any) -> Any:
    if type(one) is not type(other):
        raise Differs
    if isinstance(one, Ref):
        return _merge_refs(one, other)
    if is_dataclass(one):
        kind: Any = type(one)
        return kind(*(_merge(getattr(one, each.name), getattr(other, each.name)) for each in fields(one)))
    if isinstance(one, list) and len(one) == len(other):
        return list(map(_merge, one, other))
    if isinstance(one, dict) and one.keys() == other.keys():
        return {key: _merge(value, other[key]) for key, value in one.items()}
    if one == other or (one != one and other != other):
        return one
    if type(one) in (int, float):
        return Sized(
            one, next((power for power in (1, -1) if math.isclose(one * 2**power, other, rel_tol=1e-14)), None)
        )
    raise Differs


def _merge_refs(one: Ref, other: Ref) -> Ref:
    if (one.number, one.dtype, len(one.shape)) != (other.number, other.dtype, len(other.shape)):
        raise Differs
    if one.shape == other.shape:
        return one
    axis, *more = [axis for axis, length in enumerate(one.shape) if length != other.shape[axis]]
    return replace(one, axis=SEVERAL if more or other.shape[axis] != 2 * one.shape[axis] else axis)
