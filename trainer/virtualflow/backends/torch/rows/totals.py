"""What a node computes at a site where nodes meet, so that it goes on with the whole batch's value."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from virtualflow.backends.torch.rows.counts import token_sum
from virtualflow.backends.torch.rows.division import Form, Site

Exchange = Callable[[str, np.ndarray], np.ndarray]
"""Takes the name of a meeting and the node's part, and returns all nodes' parts, stacked in their order."""


class Totals:
    """Acts for one node. Every node ends with the whole loss, and differentiates its `share` of that."""

    def __init__(self, exchange: Exchange, share: Fraction, feeds_back: bool) -> None:
        self.exchange, self.share, self.feeds_back = exchange, share, feeds_back

    def act(self, site: Site, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        place = site.place
        if site.form is Form.NORMALIZED:
            return self._batch_norm(place, *args, **kwargs)
        if site.form is Form.SPREAD:
            variance = self._variance(place, *args, **kwargs)
            return variance.sqrt() if function.__name__ == "std" else variance
        if site.form is Form.SIZED:
            return function(*map(self._resized, args, site.powers), **kwargs)
        if site.form is Form.TOKENS:
            total, count = token_sum(function, args, kwargs)
            return self._ratio(place, total, count.number)
        part = function(*args, **kwargs)
        if site.form is Form.SELECTED:
            number = args[0].numel()
            return self._ratio(place, _wide(part if number else part.nan_to_num()) * number, number).to(part.dtype)
        if site.form is Form.EXTREME:
            parts = self.exchange(place, _wide(part).cpu().numpy())
            return torch.tensor(parts.max(0) if function.__name__ in ("max", "amax", "any") else parts.min(0)).to(part)
        if site.form is Form.MEAN:
            return self._sum(place, _wide(part) * float(self.share)).to(part.dtype)
        return self._sum(place, part)

    def add(self, place: str, part: torch.Tensor) -> torch.Tensor:
        """Returns the sum of all nodes' parts, which autograd does not follow."""
        total = np.add.accumulate(self.exchange(place, _wide(part.detach()).cpu().numpy()))[-1]  # It goes in order.
        return torch.tensor(total).to(part)

    def _sum(self, place: str, part: torch.Tensor) -> torch.Tensor:
        return _Sum.apply(part, self, place)

    def _sum_and_count(self, place: str, part: torch.Tensor, count: Any) -> tuple[torch.Tensor, torch.Tensor]:
        count = torch.as_tensor(count, dtype=torch.float64, device=part.device)
        total = self._sum(place, torch.cat([_wide(part).reshape(-1), count.reshape(1)]))
        return total[:-1].view(part.shape), total[-1].detach()

    def _ratio(self, place: str, part: torch.Tensor, count: Any) -> torch.Tensor:
        total, count = self._sum_and_count(place, part, count)
        # As in PyTorch, the mean of nothing is NaN, and its gradient is zero.
        return torch.where(count == 0, math.nan, total / torch.where(count == 0, 1, count)).to(part.dtype)

    def _resized(self, value: Any, power: int) -> Any:
        if not power:
            return value
        whole = Fraction(value) / self.share**power
        return int(whole) if isinstance(value, int) and whole.denominator == 1 else float(whole)

    def _variance(
        self,
        place: str,
        input: torch.Tensor,
        dim: Any = None,
        unbiased: bool = True,
        keepdim: bool = False,
        correction: float | None = None,
    ) -> torch.Tensor:
        if isinstance(dim, bool):
            dim, unbiased = None, dim
        # The deviations add up to zero, so no gradient flows through the mean.
        part = input.detach().sum(dim, keepdim=True, dtype=torch.float64)
        total, count = self._sum_and_count(f"{place} mean", part, input.numel() // part.numel())
        squares = (input - (total / count).to(input.dtype)).square().sum(dim, keepdim=keepdim, dtype=torch.float64)
        return (self._sum(place, squares) / (count - (int(unbiased) if correction is None else correction))).to(
            input.dtype
        )

    def _batch_norm(
        self,
        place: str,
        input: torch.Tensor,
        running_mean: torch.Tensor | None,
        running_var: torch.Tensor | None,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
    ) -> torch.Tensor:
        values = input.to(torch.promote_types(input.dtype, torch.float32))
        axes, number = [0, *range(2, input.dim())], input.numel() // input.shape[1]
        variance, mean = map(_wide, torch.var_mean(values, axes, correction=0) if number else [values.sum(axes)] * 2)
        # In float64 the difference of these two moments keeps all the digits that float32 has.
        moments, count = self._sum_and_count(place, torch.stack([mean, variance + mean * mean]) * number, number)
        mean, square = moments / count
        variance = (square - mean * mean).clamp(min=0)
        with torch.no_grad():
            for running, now in (running_mean, mean), (running_var, variance * count / (count - 1)):
                if running is not None:
                    running.data.lerp_(now.to(running.dtype), momentum)
        scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
        shift = (0 if bias is None else bias) - mean * scale
        shape = -1, *[1] * (input.dim() - 2)
        return torch.addcmul(shift.to(values.dtype).view(shape), values, scale.to(values.dtype).view(shape)).to(
            input.dtype
        )


class _Sum(torch.autograd.Function):
    """The sum over all nodes. Each node's part gets the sum of what the nodes' shares of the loss give the total."""

    @staticmethod
    def forward(context: Any, part: torch.Tensor, totals: Totals, place: str) -> torch.Tensor:
        context.totals, context.place = totals, place
        return totals.add(place, part)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        totals = context.totals
        if totals.feeds_back:
            return totals.add(f"{context.place} gradient", gradient), None, None
        return gradient / float(totals.share), None, None  # All nodes do the same with the total.


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64 if tensor.is_floating_point() else torch.int64))
