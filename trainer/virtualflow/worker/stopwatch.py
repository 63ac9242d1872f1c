"""Timing training steps, for whoever decides how many workers a job should have, and what each should do."""

import contextlib
import statistics
import time
from collections import deque
from collections.abc import Iterator
from typing import Literal, NamedTuple

from virtualflow_api.messages import Pace

_STEPS = 15
_LEAST_STEPS = 3


class Lap(NamedTuple):
    """One training step, in seconds."""

    compute: float
    exchange: float
    step: float


class Stopwatch:
    def __init__(self) -> None:
        self._spent = {"compute": 0.0, "exchange": 0.0}
        self._started = time.monotonic()
        self._laps: deque[Lap] = deque(maxlen=_STEPS)

    @contextlib.contextmanager
    def timing(self, part: Literal["compute", "exchange"]) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._spent[part] += time.monotonic() - started

    def start_tick(self) -> None:
        self._spent, self._started = dict.fromkeys(self._spent, 0.0), time.monotonic()

    def keep_tick(self) -> Lap:
        self._laps.append(Lap(self._spent["compute"], self._spent["exchange"], time.monotonic() - self._started))
        return self._laps[-1]

    def pace(self, number: int, virtual_nodes: int, lanes: int) -> Pace | None:
        """May be called from any thread."""
        if len(laps := self._laps.copy()) < _LEAST_STEPS:
            return None
        compute, exchange, step = map(statistics.median, zip(*laps, strict=True))
        return Pace(
            number=number,
            virtual_nodes=virtual_nodes,
            compute_seconds=compute,
            exchange_seconds=exchange,
            step_seconds=step,
            lanes=lanes,
        )
