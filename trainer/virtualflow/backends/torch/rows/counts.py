"""The counts by which nodes that stay apart are weighted, such as their tokens."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from virtualflow.backends.torch.rows.division import Form, Site

TOKEN_LOSSES = torch.nn.functional.cross_entropy, torch.nn.functional.nll_loss


class Count(NamedTuple):
    """What a node's value was divided by."""

    number: torch.Tensor | float
    most: int = 0
    """If tokens are counted, this is the number of all targets, including the ignored ones."""
    floor: float = 0.0
    offset: float = 0.0
    """The whole batch's divisor is `max(sum of the numbers, floor) + offset`."""


def token_arguments(args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments of one of the `TOKEN_LOSSES` by name."""
    names = "input", "target", "weight", "size_average", "ignore_index", "reduce", "reduction", "label_smoothing"
    return {**dict(zip(names, args, strict=False)), **kwargs}


def tokens_in(named: dict[str, Any], dtype: torch.dtype) -> torch.Tensor:
    """Returns what such a loss divides by: the targets that it does not ignore, each with its class's weight."""
    target, weight = named["target"], named.get("weight")
    counted = target != named.get("ignore_index", -100)
    return (counted if weight is None else weight[(target * counted).long()] * counted).sum(dtype=dtype)


def token_sum(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> tuple[torch.Tensor, Count]:
    """Takes a call of such a loss that asks for a mean, and returns the dividend and the divisor."""
    named = token_arguments(args, kwargs)
    total = function(**{**named, "reduction": "sum"})
    dtype = torch.float64 if total.dtype is torch.float64 else torch.float32
    return total, Count(tokens_in(named, dtype), named["target"].numel())


class Counter:
    """Notes the counts at a node's sites. Where a count is 0 the node goes on with 0, and not with NaN."""

    def __init__(self) -> None:
        self.counts: dict[str, Count] = {}

    def act(self, site: Site, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if site.form is Form.TOKENS:
            total, count = token_sum(function, args, kwargs)
            self.counts[site.place] = count
            return (total / torch.where(count.number == 0, 1, count.number)).to(total.dtype)
        if site.form is Form.QUOTIENT:
            self.counts[site.place] = Count(args[1].clone())
            return function(args[0], torch.ones_like(args[1]))  # The node's own divisor may be 0.
        result = function(*args, **kwargs)
        if site.form is Form.SELECTED:
            self.counts[site.place] = Count(args[0].numel())
            return result if args[0].numel() else result.nan_to_num()
        constant = args[1] if args[1:] else kwargs["min" if site.form is Form.FLOOR else "other"]
        self.counts[site.place] = Count(args[0].clone(), **{site.form.value: constant})
        return result
