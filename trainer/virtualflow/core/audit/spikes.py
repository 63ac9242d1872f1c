"""Noticing a step whose loss or gradient norm stands out from those before it."""

import math
import statistics
from collections import deque
from typing import Literal

from virtualflow_api.history import Spike

WINDOW = 64
LEAST_STEPS = 16
DEVIATIONS = 6
"""A spike exceeds the window's median by this many times the distance from there to the 90th percentile."""
FACTORS = {"loss": 1.0, "gradient norm": 2.0}
"""A spike also exceeds the median by this many times its size."""
QUIET_STEPS = 10
"""A value that follows a spike within this many steps is taken for part of the same spike."""


class _Level:
    def __init__(self, of: Literal["loss", "gradient norm"]) -> None:
        self._of = of
        self._window: deque[float] = deque(maxlen=WINDOW)
        self._count = 0
        self._usual, self._limit = 0.0, math.inf

    def see(self, step: int, value: float) -> Spike | None:
        if not math.isfinite(value):
            return None
        spike = Spike(step=step, of=self._of, value=value, usual=self._usual) if value > self._limit else None
        self._window.append(value)
        self._count += 1
        if self._count % LEAST_STEPS == 0:
            self._usual = statistics.median(ordered := sorted(self._window))
            spread = ordered[len(ordered) * 9 // 10] - self._usual
            self._limit = self._usual + max(DEVIATIONS * spread, FACTORS[self._of] * abs(self._usual))
        return spike


class SpikeDetector:
    """Finds the spikes among the steps of one call."""

    def __init__(self) -> None:
        self._levels = _Level("loss"), _Level("gradient norm")
        self._last = -QUIET_STEPS
        self._was_finite: bool | None = None

    def see(self, step: int, loss: float, gradient_norm: float) -> Spike | None:
        """A gradient that is not finite is no spike by itself, since a loss scale makes one now and then."""
        of_loss, of_norm = self._levels[0].see(step, loss), self._levels[1].see(step, gradient_norm)
        was_finite, self._was_finite = self._was_finite, math.isfinite(loss)
        if was_finite and not self._was_finite:
            return Spike(step=step, of="loss")
        if (spike := of_loss or of_norm) and step - self._last >= QUIET_STEPS:
            self._last = step
            return spike
        return None
