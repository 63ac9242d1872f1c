"""The weights with which `vf.evaluate` combines the means of its batches.

A node runs whole batches, so nothing is cut. But a mean over tokens must be weighted by its tokens, and a quotient of
sums by its divisor. So the function runs under a mode that follows each mean from its reduction to the result.
"""

import operator
import weakref
from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from virtualflow.backends.torch.data.batch import Batch
from virtualflow.backends.torch.data.nesting import leaves
from virtualflow.backends.torch.internals.tracing import tree_leaves, uncompiled
from virtualflow.backends.torch.rows.counts import TOKEN_LOSSES, token_arguments, tokens_in
from virtualflow.backends.torch.step.nodes import refusal

_COPIES = {"to", "cpu", "cuda", "detach", "clone", "float", "double", "long", "int", "type", "type_as", "squeeze"}
_COPIES |= {"view", "reshape", "item", "__float__", "__int__", "numpy", "tolist", "nan_to_num"}
_STATISTICS = {"max", "min", "amax", "amin", "median", "quantile", "std", "var", "norm", "prod", "logsumexp"}
_ARITHMETIC = {"add": "add", "sub": "sub", "mul": "mul", "div": "div", "truediv": "div", "divide": "div"}


class _Data(Enum):
    ROWS = auto()
    """It depends on the batch."""
    SELECTED = auto()
    """It holds the elements that a mask has picked."""
    SUM = auto()
    STATISTIC = auto()
    """It is one number for the batch, from which that for several batches does not follow, as a root of a mean is."""


class _Mean(NamedTuple):
    weight: Any = None
    """What it has been divided by, or None for the batch's rows."""
    terms: tuple[tuple[Any, Any], ...] = ()
    """If it is a sum of means, this holds the value and the weight of each."""


_Origin = _Data | _Mean | None
_ADVICE: dict[_Data, str] = {
    _Data.SUM: "a sum. Take the mean, or divide the sum by the number of rows or tokens.",
    _Data.STATISTIC: "none, so its value over all rows does not follow from the batches'. Return the means that it is "
    "made of, such as the mean squared error for its root, and compute it from the result.",
}


def measure(function: Callable[[Any], Any], batch: Batch) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Returns each of a batch's means times its weight, and that weight. Their first axis is that of a sum's terms."""
    rows = batch.whole()
    origins = _Origins()
    for leaf in leaves(rows):
        origins.mark(leaf, _Data.ROWS)
    with uncompiled(), origins:  # No mode sees into compiled code.
        means = function(rows)
    if not isinstance(means, Mapping):
        raise refusal(f"vf.evaluate's function returned a {type(means).__name__}. Return a dict of means.")
    measured = {}
    for name, mean in means.items():
        origin = origins.of(mean)
        if isinstance(origin, _Data) and origin in _ADVICE and not _array(mean).ndim:
            raise refusal(f"vf.evaluate's function must return means, but its {name!r} is {_ADVICE[origin]}")
        terms = [(value, batch.rows if weight is None else weight) for value, weight in _terms(mean, origin)]
        values = np.stack([_array(value) for value, _ in terms])
        weights = np.stack([np.broadcast_to(_array(weight), values.shape[1:]) for _, weight in terms])
        measured[name] = np.where(weights == 0, 0, values) * weights, weights  # The mean of nothing is NaN.
    return measured


def _terms(value: Any, origin: _Origin) -> tuple[tuple[Any, Any], ...]:
    if isinstance(origin, _Mean):
        return origin.terms or ((_array(value).copy(), origin.weight),)
    return ((value, None),)


def _is_over_rows(origin: _Origin) -> bool:
    return isinstance(origin, _Mean) and origin.weight is None and not origin.terms


def _array(value: Any) -> np.ndarray:
    if isinstance(value, np.ndarray | int | float):
        return np.asarray(value, np.float64)
    return torch.as_tensor(value, dtype=torch.float64, device="cpu").numpy(force=True)


class _Origins(TorchFunctionMode):
    """Knows what each tensor of a run has come from."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Callable[[], Any], _Origin]] = {}

    def of(self, value: Any) -> _Origin:
        entry = self._known.get(id(value))
        return entry[1] if entry and entry[0]() is value else None

    def mark(self, value: Any, origin: _Origin) -> None:
        if isinstance(value, torch.Tensor | np.ndarray):
            self._known[id(value)] = weakref.ref(value), origin
        elif isinstance(value, float | list):
            self._known[id(value)] = (lambda: value), origin

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        found = [origin for each in tree_leaves((args, kwargs)) if (origin := self.of(each))]
        if not found:
            return func(*args, **kwargs)
        # This comes first, since the call may change its arguments.
        origin = self._reduced(func, args, kwargs) or self.combined(func.__name__, args, kwargs)
        result = func(*args, **kwargs)
        if not origin:
            is_of_reductions = all(isinstance(each, _Mean) or each in (_Data.SUM, _Data.STATISTIC) for each in found)
            if torch.is_tensor(result) and not result.dim() and (is_of_reductions or func.__name__ in _STATISTICS):
                origin = _Data.STATISTIC
            else:
                origin = _Data.SELECTED if any(each is _Data.SELECTED for each in found) else _Data.ROWS
        if func.__name__ == "item":
            return self.number(result, origin)
        for each in result if isinstance(result, tuple) else [result]:
            self.mark(each, origin)
        return result

    def number(self, value: Any, origin: _Origin) -> Any:
        """Returns a Python number whose arithmetic is followed."""
        if type(value) is float or (type(value) is int and origin is _Data.SUM):
            value = _Float(value)
            value.origins = self
            self.mark(value, origin)
        return value

    def combined(self, name: str, args: Any, kwargs: Mapping[str, Any] = {}) -> _Origin:
        """Returns the origin of what is linear in a sum or a mean, or is a quotient of sums."""
        first, second = map(self.of, [*args, None, None][:2])
        if name in _COPIES or (name in ("sum", "mean") and _is_over_rows(first)):
            return first
        if name in ("neg", "__neg__"):
            return self.combined("mul", (args[0], -1))
        if name in ("clamp", "clamp_min", "clip"):
            return first if first is _Data.SUM and not args[0].dim() else None
        name = name.strip("_")
        if name[:1] in "ri" and name[1:] in _ARITHMETIC:
            name, is_reversed = name[1:], name[0] == "r"
            first, second, args = (second, first, args[::-1]) if is_reversed else (first, second, args)
        if not (kind := _ARITHMETIC.get(name)) or len(args) != 2 or kwargs:
            return None
        if kind == "div" and first is _Data.SUM and (second is _Data.SUM or isinstance(args[1], int | float)):
            return _Mean(float(args[1]) if isinstance(args[1], int | float) else args[1].clone())
        if kind in ("add", "sub"):
            if not all(isinstance(each, _Mean | None) for each in (first, second)):
                return (first or second) if None in (first, second) or first is second else None
            if any(np.ndim(each) if not torch.is_tensor(each) else each.dim() for each in args):
                return (first or second) if None in (first, second) else None
            sign = 1 if kind == "add" else -1
            later = [(sign * _array(value), weight) for value, weight in _terms(args[1], second)]
            return _Mean(terms=(*_terms(args[0], first), *later))
        if second is not None and (first is not None or kind == "div"):
            return None
        origin, factor = (first, args[1]) if second is None else (second, args[0])
        if isinstance(origin, _Mean) and origin.terms:
            scale = operator.mul if kind == "mul" else operator.truediv
            return _Mean(terms=tuple((scale(_array(value), _array(factor)), weight) for value, weight in origin.terms))
        return origin

    def _reduced(self, function: Any, args: Any, kwargs: dict[str, Any]) -> _Origin:
        name, source = function.__name__, self.of(args[0]) if args else None
        if name == "masked_select" or (name == "__getitem__" and self._is_mask(args[1])):
            return _Data.SELECTED
        if function in TOKEN_LOSSES:
            named = token_arguments(args, kwargs)
            if named.get("reduction", "mean") == "mean" and not named["target"].is_floating_point():
                return _Mean(tokens_in(named, torch.float64))
        reduction = kwargs.get("reduction", name)
        if reduction in ("sum", "count_nonzero") and not _is_over_rows(source):
            return _Data.SUM
        if reduction in ("mean", "batchmean"):
            return _Mean(args[0].numel() if source is _Data.SELECTED else None)
        return None

    def _is_mask(self, index: Any) -> bool:
        indexes = index if isinstance(index, tuple) else [index]
        return any(torch.is_tensor(each) and each.dtype is torch.bool and self.of(each) for each in indexes)


def _arithmetic(name: str) -> tuple[Any, Any]:
    """Returns the methods of `_Float` for an operator: the plain one, and the reflected one."""

    def compute(number: "_Float", pair: tuple[Any, Any]) -> Any:
        if not all(isinstance(each, int | float) for each in pair):
            return NotImplemented
        origin = number.origins.combined(name, pair) or _Data.STATISTIC
        return number.origins.number(getattr(operator, name)(*map(float, pair)), origin)

    return lambda self, other: compute(self, (self, other)), lambda self, other: compute(self, (other, self))


class _Float(float):
    """A result of `item()` that tells of its arithmetic. A count is one too: `100.0 * count` asks no int."""

    origins: _Origins
    __add__, __radd__ = _arithmetic("add")
    __sub__, __rsub__ = _arithmetic("sub")
    __mul__, __rmul__ = _arithmetic("mul")
    __truediv__, __rtruediv__ = _arithmetic("truediv")
    __pow__, __rpow__ = _arithmetic("pow")

    def __index__(self) -> int:
        if not self.is_integer():
            raise TypeError("'float' object cannot be interpreted as an integer")
        return int(self)

    def __reduce__(self) -> Any:
        return float, (float(self),)
