"""What all parts of one history share: virtual time, the one source of chance, and the record of what happened."""

import asyncio
import random
import selectors
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path

EPOCH = datetime(2030, 1, 1, tzinfo=UTC)


class _TimeSkipper(selectors.SelectSelector):
    """Where an event loop would sleep, this moves its clock on."""

    now = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        assert timeout is not None, "nothing is left that could happen"
        self.now += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    """An event loop whose time passes only when nothing else is left to do."""

    def __init__(self) -> None:
        self._skipper = _TimeSkipper()
        super().__init__(self._skipper)

    def time(self) -> float:
        return self._skipper.now


class World:
    """The event loop, the random numbers and the trace of one history."""

    def __init__(self, seed: int) -> None:
        self.loop = VirtualLoop()
        self.chance = random.Random(seed)
        self.trace: list[str] = []
        self.violations: list[str] = []
        self.folder: Path
        """The folder that holds the workers' own disks while a history runs."""
        self.on_trouble: Callable[[str], None] = lambda reason: None
        """It is called whenever the operator warns the job's owner."""
        self.on_point: Callable[[str, int | None], None] = lambda kind, worker: None
        """It is called wherever a fault can strike, with the kind of place and the worker (None for the operator)."""

    def now(self) -> datetime:
        return EPOCH + timedelta(seconds=self.loop.time())

    def note(self, text: str) -> None:
        self.trace.append(f"{self.loop.time():9.3f}  {text}")

    def violate(self, text: str) -> None:
        self.violations.append(text)
        self.note(f"VIOLATION: {text}")
