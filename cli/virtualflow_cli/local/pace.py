"""How often a local job's controller looks at its job and polls its workers."""

import math
import time

from virtualflow_operator.control.poll_budget import PollBudget

LOOK_SECONDS = 0.05
ALERT_SECONDS = 1.5
"""After a change, the pace stays at its quickest for this long."""
CALM_SLOWDOWN = 6


class Pace(PollBudget):
    """Slows down while a job does nothing but train, so that its controller costs little.

    What a worker has to tell at once, and its death, still end a poll at once.
    """

    def __init__(self) -> None:
        super().__init__(poll_seconds=0.4, progress_seconds=0.3)
        self._alert_until = math.inf

    def note_change(self) -> None:
        self._alert_until = time.monotonic() + ALERT_SECONDS

    @property
    def slowdown(self) -> float:
        return min(CALM_SLOWDOWN, max(1, 1 + 4 * (time.monotonic() - self._alert_until)))

    @property
    def look_seconds(self) -> float:
        return LOOK_SECONDS * self.slowdown
