"""Time and threads. The worker reaches both through this class alone, so that a simulation can replace them."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable

NICENESS = 10
"""With this niceness a background thread gets all of an idle core, and a tenth of a busy one."""


class Clock:
    """The real monotonic clock and real threads."""

    def now(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def condition(self) -> threading.Condition:
        return threading.Condition()

    def start_thread(self, name: str, work: Callable[[], object], background: bool = False) -> None:
        """Starts a daemon thread. A `background` thread gives way to training."""

        def run() -> None:
            if background and sys.platform == "linux":  # Elsewhere, a priority belongs to the whole process.
                with contextlib.suppress(OSError):
                    os.nice(NICENESS)
            work()

        threading.Thread(target=run, name=f"virtualflow-{name}", daemon=True).start()
