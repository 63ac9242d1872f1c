"""Time and threads. The worker reaches both through this class alone, so that a simulation can replace them."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable

NICENESS = 10
"""A background thread takes the time in which a core is idle, and a tenth of a core that never is."""


class Clock:
    def now(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def condition(self) -> threading.Condition:
        return threading.Condition()

    def start_thread(self, name: str, work: Callable[[], object], background: bool = False) -> None:
        def run() -> None:
            if background and sys.platform == "linux":  # Elsewhere, a priority belongs to the whole process.
                with contextlib.suppress(OSError):
                    os.nice(NICENESS)
            work()

        threading.Thread(target=run, name=f"virtualflow-{name}", daemon=True).start()
