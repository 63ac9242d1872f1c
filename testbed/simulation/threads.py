"""A worker's threads as greenlets. One runs at a time, and gives way only where the seed says so."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass

from greenlet import GreenletExit, getcurrent, greenlet

from testbed.simulation.world import World

PREEMPTION_CHANCE = 0.02
PREEMPTION_SECONDS = 0.02


class Thread(greenlet):
    """A simulated thread, which knows the process that it belongs to."""

    owner: "Threads"


@dataclass(slots=True)
class Wait:
    """One wait of a thread, which only the first wake-up ends."""

    thread: greenlet | None
    """The waiting thread, or None once the wait is over."""


class Threads:
    """All threads of one process. It is also that worker's `Clock`."""

    def __init__(self, world: World, worker: int) -> None:
        self.worker = worker
        self.alive = True
        self._world = world
        self.loop = world.loop
        self._scheduler = getcurrent()
        self._threads: list[Thread] = []
        self._freezes = 0
        self._held: list[Wait] = []

    def now(self) -> float:
        self.point("line")
        return self.loop.time()

    def sleep(self, seconds: float) -> None:
        self.wait([], seconds)

    def condition(self) -> "Condition":
        return Condition(self)

    def start_thread(self, name: str, work: Callable[[], object], background: bool = False) -> None:
        def run() -> None:
            try:
                work()
            except Exception:
                self._world.violate(f"thread {name} of worker {self.worker} died: {traceback.format_exc()}")
            finally:
                self._threads.remove(thread)

        if self.alive:
            thread = Thread(run, self._scheduler)
            thread.owner = self
            self._threads.append(thread)
            self.loop.call_soon(self._resume, Wait(thread))

    def point(self, kind: str) -> None:
        """Here a fault may strike, or another thread run."""
        self._end_if_dead()
        self._world.on_point(kind, self.worker)
        if self._freezes or self._world.chance.random() < PREEMPTION_CHANCE:
            self.sleep(self._world.chance.random() * PREEMPTION_SECONDS)
        self._end_if_dead()

    def wait(self, queue: list[Wait], seconds: float | None) -> None:
        """Waits until `wake(queue)` is called, or until the seconds have passed."""
        self._end_if_dead()
        queue.append(wait := Wait(getcurrent()))
        timer = None if seconds is None else self.loop.call_later(seconds, self._resume, wait)
        self._scheduler.switch()
        if timer:
            timer.cancel()

    def wake(self, queue: list[Wait]) -> None:
        for wait in queue:
            if wait.thread is not None:
                self.loop.call_soon(self._resume, wait)
        queue.clear()

    def freeze(self) -> None:
        self._freezes += 1

    def thaw(self) -> None:
        self._freezes -= 1
        if not self._freezes:
            self._world.chance.shuffle(self._held)
            self.wake(self._held)

    def kill(self) -> None:
        """`finally` blocks still run, unlike in a killed process, but each way out of the process raises again."""
        self.alive = False
        self.loop.call_soon(self.unwind)

    def unwind(self) -> None:
        for thread in self._threads[:]:
            thread.throw(GreenletExit)
        self._threads.clear()

    def _resume(self, wait: Wait) -> None:
        if wait.thread is None or not self.alive:
            return
        if self._freezes:
            self._held.append(wait)
        else:
            thread, wait.thread = wait.thread, None
            thread.switch()

    def _end_if_dead(self) -> None:
        if not self.alive:
            raise GreenletExit


class Condition:
    """The part of `threading.Condition` that a worker uses."""

    def __init__(self, threads: Threads) -> None:
        self._threads = threads
        self._holder: greenlet | None = None
        self._depth = 0
        self._locked_out: list[Wait] = []
        self._waiting: list[Wait] = []

    def __enter__(self) -> None:
        self._threads.point("line")
        self._acquire(1)

    def __exit__(self, *error: object) -> None:
        self._release(1)

    def notify_all(self) -> None:
        self._threads.wake(self._waiting)

    def wait_for(self, predicate: Callable[[], object], seconds: float | None = None) -> object:
        now = self._threads.loop.time
        end = None if seconds is None else now() + seconds
        while not (result := predicate()) and (end is None or end - now() > 1e-6):
            self._release(depth := self._depth)
            self._threads.wait(self._waiting, None if end is None else end - now())
            self._acquire(depth)
        return result

    def _acquire(self, depth: int) -> None:
        while self._holder not in (None, getcurrent()):
            self._threads.wait(self._locked_out, None)
        self._holder, self._depth = getcurrent(), self._depth + depth

    def _release(self, depth: int) -> None:
        self._depth -= depth
        if not self._depth:
            self._holder = None
            self._threads.wake(self._locked_out)
