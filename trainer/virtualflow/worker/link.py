"""What the training thread and the agent share: the operator's last orders, and this worker's report."""

import threading
import time
from collections.abc import Callable
from typing import Any, Literal

from virtualflow.logs import log
from virtualflow_api.messages import MAX_NOTICES, MAX_TEXT, Membership, Notice, Orders, Pace, Progress, Report

Activity = Literal["busy_seconds", "waiting_seconds"] | None


class OperatorLink:
    def __init__(self, worker: int) -> None:
        self.orders: Orders | None = None
        self.abandoned = False
        """This worker has to go, and the operator is not there to arrange it."""
        self.heard = time.monotonic()
        self.ticks = 0
        self.progress: Callable[[], Progress] = Progress
        self.pace: Callable[[], Pace | None] = lambda: None
        self.listeners: list[Callable[[], None]] = []
        """Called on the agent's threads after `orders` or `abandoned` has changed."""
        self._report = Report(id=worker, revision=1)
        self._activity: tuple[Activity, float] = (None, 0)
        self._changed = threading.Condition()

    @property
    def membership(self) -> Membership:
        return self.orders.membership if self.orders else Membership()

    def interrupts(self, number: int) -> bool:
        return self.abandoned or (self.orders is not None and self.orders.membership.interrupts >= number)

    def accept(self, orders: Orders) -> None:
        """Ignores orders that are older than those it has, or that put other members under the same number."""
        with self._changed:
            old, new = self.membership, orders.membership
            if new.number < old.number or (new.number == old.number and new.members != old.members):
                return
            if new.number > old.number and self._activity[0] == "waiting_seconds":
                self.start("waiting_seconds")
            self.orders = orders
        self._tell_listeners()

    def abandon(self) -> None:
        self.abandoned = True
        self._tell_listeners()

    def wait_until(self, condition: Callable[[], object], seconds: float | None = None) -> bool:
        with self._changed:
            return bool(self._changed.wait_for(condition, seconds))

    def start(self, activity: Activity) -> None:
        """Restarts the clock by which the operator tells a stuck worker or group."""
        self._activity = (activity, time.monotonic())

    def update(self, **fields: Any) -> None:
        """Changes the report, and answers a waiting poll."""
        with self._changed:
            self._report = self._report.model_copy(update={**fields, "revision": self._report.revision + 1})
            self._changed.notify_all()

    def warn(self, reason: str, message: str) -> None:
        notice = Notice(reason=reason, message=message[:MAX_TEXT])
        with self._changed:
            if notice not in self._report.notices:
                log(message, warning=True)
                self.withdraw(reason)
                self.update(notices=[*self._report.notices, notice][-MAX_NOTICES:])

    def withdraw(self, reason: str) -> None:
        with self._changed:
            self.update(notices=[notice for notice in self._report.notices if notice.reason != reason])

    def report(self, after: int = 0, seconds: float = 0) -> Report:
        with self._changed:
            self._changed.wait_for(lambda: self._report.revision > after, seconds)
            fields: dict[str, Any] = {"seen": self.membership.number, "ticks": self.ticks}
            fields |= {"progress": self.progress(), "pace": self.pace()}
            activity, since = self._activity
            if activity:
                fields[activity] = time.monotonic() - since
            return self._report.model_copy(update=fields)

    def _tell_listeners(self) -> None:
        with self._changed:
            self._changed.notify_all()
        for listener in self.listeners:
            listener()
