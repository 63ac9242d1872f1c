"""What a worker tells the operator when it is polled."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any, Literal

from virtualflow.core.errors import printable
from virtualflow.core.host.clock import Clock
from virtualflow_api.messages import MAX_TEXT, MAX_WARNINGS, Report, WorkerWarning

log = logging.getLogger(__name__)

Timer = Literal["busy_seconds", "waiting_seconds"] | None


class Reporter:
    """Holds the worker's current `Report`. Any thread may change it, and each change answers a waiting poll."""

    def __init__(self, worker: int, clock: Clock) -> None:
        self.iterations = 0
        self._clock = clock
        self._report = Report(id=worker, revision=1)
        self._timer: tuple[Timer, float] = (None, 0)
        self._progressed = clock.now()
        self._changed = clock.condition()

    def note_progress(self) -> None:
        """Restarts the report's `idle_seconds`."""
        self._progressed = self._clock.now()

    def start_timer(self, timer: Timer) -> None:
        """Restarts the timer by which the operator recognizes a stuck worker or group. None stops it."""
        self._timer = (timer, self._clock.now())

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Surrounds a wait for a peer, after which the timer that was running starts again."""
        before, _ = self._timer
        self.start_timer("waiting_seconds")
        try:
            yield
        finally:
            self.start_timer(before)

    def restart_wait(self) -> None:
        if self._timer[0] == "waiting_seconds":
            self.start_timer("waiting_seconds")

    def update(self, **fields: Any) -> None:
        """Changes the report, and answers a waiting poll."""
        with self._changed:
            if any(getattr(self._report, name) != value for name, value in fields.items()):
                self._report = self._report.model_copy(update={**fields, "revision": self._report.revision + 1})
                self._changed.notify_all()

    def warn(self, reason: str, message: str) -> None:
        """Logs a warning, and puts it in the report in place of any earlier one with the same reason."""
        warning = WorkerWarning(reason=reason, message=printable(message)[:MAX_TEXT])
        with self._changed:
            if warning not in self._report.warnings:
                log.warning(message)
                self.update(warnings=[*self._warnings_except(reason), warning][-MAX_WARNINGS:])

    def withdraw(self, reason: str) -> None:
        """Takes the warning with this reason out of the report."""
        with self._changed:
            self.update(warnings=self._warnings_except(reason))

    def report(self, after: int = 0, seconds: float = 0) -> Report:
        """Returns the report once its revision is above `after`, or when `seconds` have passed."""
        with self._changed:
            self._changed.wait_for(lambda: self._report.revision > after, seconds)
            idle = int(self._clock.now() - self._progressed)
            timer, since = self._timer
            running: dict[str, float] = {timer: self._clock.now() - since} if timer else {}
            return self._report.model_copy(update={"iterations": self.iterations, "idle_seconds": idle, **running})

    def _warnings_except(self, reason: str) -> list[WorkerWarning]:
        return [warning for warning in self._report.warnings if warning.reason != reason]
