"""Noticing that code compares a tensor's length with a number, as in `if len(x) < batch_size`.

Two traces cannot show such a branch if the threshold lies beyond both, and the whole batch would take the other way.
But they show how the difference between the two sides grows with the rows, and so where it changes its sign.
"""

import inspect
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch

from virtualflow.core.own_code import is_own_file, own_file

OnComparison = Callable[[FrameType, float], None]
"""Takes the frame that has compared a length, and the difference between the two sides."""


def _comparison(compare: Callable[[Any, Any], bool]) -> Any:
    def method(length: "Length", other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        other = int(other) if isinstance(other, int) else other
        caller: Any = inspect.currentframe().f_back  # type: ignore[union-attr]
        # Libraries test sizes for equality to check their arguments.
        if compare not in (operator.eq, operator.ne) or is_own_file(caller.f_code.co_filename):
            length.tell(caller, int(length) - other)
        return compare(int(length), other)

    return method


def _arithmetic(name: str) -> Any:
    def method(length: "Length", other: Any) -> Any:
        result = getattr(int, name)(length, other)
        if name == "__floordiv__" and result == 0:  # It stays 0 in both traces if the divisor is large enough.
            length.tell(inspect.currentframe().f_back, int(length) - int(other))  # type: ignore[union-attr, arg-type]
        return result if result is NotImplemented else watched(result, length.tell)

    return method


class Length(int):
    """The length of an axis, or a whole number that is computed from one. It tells of each comparison."""

    tell: OnComparison
    __eq__, __ne__, __lt__ = _comparison(operator.eq), _comparison(operator.ne), _comparison(operator.lt)
    __le__, __gt__, __ge__ = _comparison(operator.le), _comparison(operator.gt), _comparison(operator.ge)
    __add__, __sub__, __mul__, __floordiv__ = map(_arithmetic, ("__add__", "__sub__", "__mul__", "__floordiv__"))
    __radd__, __rsub__, __rmul__ = map(_arithmetic, ("__radd__", "__rsub__", "__rmul__"))
    __hash__ = int.__hash__

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)


def watched(size: int | torch.Size, tell: OnComparison) -> Any:
    """Returns a length, or a whole shape, as `Length`s."""
    if isinstance(size, torch.Size):
        return torch.Size([watched(length, tell) for length in size])
    length = Length(size)
    length.tell = tell
    return length


@contextmanager
def len_through_size() -> Iterator[None]:
    """Makes `len` in the script's own modules ask a tensor for its `size`, since the built-in returns a plain int."""
    modules = [vars(module) for name, module in list(sys.modules.items()) if own_file(name)]
    lent = [names for names in modules if "len" not in names]
    for names in lent:
        names["len"] = _len
    try:
        yield
    finally:
        for names in lent:
            names.pop("len", None)


def _len(sized: Any) -> int:
    return sized.size(0) if isinstance(sized, torch.Tensor) and sized.dim() else len(sized)
