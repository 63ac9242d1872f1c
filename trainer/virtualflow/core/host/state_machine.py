"""Shares a worker's one `Lifecycle` among its threads."""

import logging
from collections.abc import Callable

from virtualflow.core.host.clock import Clock
from virtualflow.core.protocol.events import Effect, WorkerEvent
from virtualflow.core.protocol.lifecycle import Lifecycle, advance

log = logging.getLogger(__name__)


class StateMachine:
    """Applies events to the lifecycle under a lock, and carries out their effects after releasing it."""

    def __init__(self, life: Lifecycle, clock: Clock, carry_out: Callable[[Effect], None]) -> None:
        self.life = life
        self.listeners: list[Callable[[], None]] = []
        """These are called after each change, on the thread that brought the event."""
        self._carry_out = carry_out
        self._changed = clock.condition()

    def handle(self, event: WorkerEvent) -> None:
        with self._changed:
            before = self.life
            after, effects = advance(before, event)
            if after is before and not effects:
                return
            self.life = after
            self._changed.notify_all()
        log.debug("%s in %s leads to %s", type(event).__name__, before.stage.name, after.stage.name)
        for effect in effects:
            self._carry_out(effect)
        for listener in self.listeners:
            listener()

    def wait_until(self, condition: Callable[[Lifecycle], object], seconds: float | None = None) -> bool:
        """Waits until the lifecycle meets the condition or `seconds` have passed, and returns whether it is met."""
        with self._changed:
            return bool(self._changed.wait_for(lambda: condition(self.life), seconds))
