"""Noticing that the script compares a tensor's length with a number, as in `if len(x) < batch_size`.

Two traces cannot show such a branch if the threshold lies beyond both, and the whole batch would take the other way.
"""

import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch

from virtualflow.core.own_code import is_own_file, own_file

OnComparison = Callable[[int, float], None]
"""Takes an axis, and the number with which its length has been compared."""


def _comparison(compare: Callable[[Any, Any], bool]) -> Any:
    def method(length: "Length", other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        other = int(other) if isinstance(other, int) else other
        length.tell(length.axis, other)
        return compare(int(length), other)

    return method


class Length(int):
    """The length of an axis, which tells of each comparison."""

    axis: int
    tell: OnComparison
    __eq__, __ne__, __lt__ = _comparison(operator.eq), _comparison(operator.ne), _comparison(operator.lt)
    __le__, __gt__, __ge__ = _comparison(operator.le), _comparison(operator.gt), _comparison(operator.ge)
    __hash__ = int.__hash__


def watched(size: int | torch.Size, axis: int, tell: OnComparison) -> Any:
    """Returns the length of an axis, or a whole shape, as `Length`s."""
    if isinstance(size, torch.Size):
        return torch.Size([watched(length, axis, tell) for axis, length in enumerate(size)])
    length = Length(size)
    length.axis, length.tell = axis, tell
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


def is_asked_by_script(caller: FrameType) -> bool:
    """Returns whether the script's own code asks for a size. Libraries compare sizes to check their arguments."""
    return caller.f_code is _len.__code__ or is_own_file(caller.f_code.co_filename)
