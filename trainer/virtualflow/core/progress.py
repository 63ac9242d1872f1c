"""Working out the figures of a task's `Progress`."""

import math
import time
from collections.abc import Mapping
from typing import Any

from virtualflow_api.messages import MAX_METRICS

_THROUGHPUT_SECONDS = 5.0


def reportable(logs: Mapping[str, Any]) -> dict[str, float]:
    """Returns those logs that fit into a job's status. They are finite numbers, and the loss comes first."""
    finite = [(name[:64], value) for name, value in logs.items() if isinstance(value, float) and math.isfinite(value)]
    return dict(sorted(finite, key=lambda item: item[0] != "loss")[:MAX_METRICS])


def has_non_finite_loss(logs: Mapping[str, Any]) -> bool:
    """Looks at every log with "loss" in its name, since a custom step names its losses as it likes."""
    return any("loss" in name and isinstance(value, float) and not math.isfinite(value) for name, value in logs.items())


class ThroughputMeter:
    """Measures how many examples a second a task has processed over the last few seconds."""

    def __init__(self) -> None:
        self._readings: list[tuple[float, int]] = []

    def at(self, examples: int) -> float | None:
        """Takes the count of examples so far, and returns the rate, or None if there is none yet."""
        now = time.monotonic()
        if not self._readings or now - self._readings[-1][0] > _THROUGHPUT_SECONDS:
            self._readings = [*self._readings[-1:], (now, examples)]
        since, before = self._readings[0]
        return (examples - before) / (now - since) if examples > before and now > since else None
