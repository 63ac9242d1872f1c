"""Timing training steps, for whoever decides how many workers a job should have, and what each should do."""

import contextlib
import statistics
from collections import deque
from collections.abc import Iterator
from typing import Literal

from virtualflow.core.host.clock import Clock
from virtualflow.core.mapping.balancer import StepTimes
from virtualflow_api.messages import StepTiming

_STEPS = 15
_LEAST_STEPS = 3
_STEPS_PER_SAMPLE = 100


class Stopwatch:
    """Keeps how long the latest steps took, and how much of that went into computing and into the exchange."""

    def __init__(self, clock: Clock, samples: bool = False) -> None:
        """If it `samples`, it measures the computing of few steps, and assumes the same share in the others."""
        self._now = clock.now
        self._samples = samples
        self._kept = 0
        self._share = 0.0
        self._spent = {"compute": 0.0, "exchange": 0.0}
        self._started = self._now()
        self._steps: deque[StepTimes] = deque(maxlen=_STEPS)

    @property
    def is_measuring(self) -> bool:
        """Whether this iteration's time of computing counts, so that a device must have finished before it ends."""
        return not self._samples or self._kept < _STEPS or self._kept % _STEPS_PER_SAMPLE == 0

    @contextlib.contextmanager
    def timing(self, part: Literal["compute", "exchange"]) -> Iterator[None]:
        """Adds the block's time to this part, less any time that an inner block has counted."""
        started, before = self._now(), sum(self._spent.values())
        yield
        self._spent[part] += max(0.0, self._now() - started - (sum(self._spent.values()) - before))

    def start_iteration(self) -> None:
        self._spent, self._started = dict.fromkeys(self._spent, 0.0), self._now()

    def keep_iteration(self, steps: int = 1, reading: float = 0.0) -> StepTimes:
        """Records the iteration that has just ended, which ran this many steps, and returns the times of one step.

        Computing counts as no shorter than `reading` the nodes' rows. A worker that happens to be ahead reads while it
        waits for the others, and would otherwise seem to have time to spare.
        """
        whole = self._now() - self._started
        if self.is_measuring:
            self._share = self._spent["compute"] / whole if whole else 0.0
        compute = max(self._spent["compute"] if self.is_measuring else self._share * whole, reading)
        self._kept += 1
        seconds = compute, min(self._spent["exchange"], max(0.0, whole - compute)), whole
        self._steps.append(StepTimes(*(each / steps for each in seconds)))
        return self._steps[-1]

    def step_timing(self, number: int, virtual_nodes: int, threads: int) -> StepTiming | None:
        """Returns the medians of the latest steps, or None if there are too few. Any thread may call this."""
        if len(steps := self._steps.copy()) < _LEAST_STEPS:
            return None
        compute, exchange, step = map(statistics.median, zip(*steps, strict=True))
        return StepTiming(
            number=number,
            virtual_nodes=virtual_nodes,
            compute_seconds=compute,
            exchange_seconds=exchange,
            step_seconds=step,
            threads=threads,
        )
