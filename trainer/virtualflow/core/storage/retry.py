"""Waiting, with a word on why, for storage that is away."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from virtualflow.core.errors import FatalError
from virtualflow.core.host.clock import Clock
from virtualflow.core.host.reporter import Reporter
from virtualflow.core.storage import outages
from virtualflow_api.messages import STORAGE_AWAY

T = TypeVar("T")

OUTAGE_SECONDS = 600
MAX_DELAY_SECONDS = 10


@dataclass
class StorageRetry:
    url: str
    clock: Clock
    reporter: Reporter

    def __call__(self, access: Callable[[], T]) -> T:
        """Repeats it while it fails in a way that may pass. An outage that lasts ends as a crash."""
        deadline, delay = self.clock.now() + OUTAGE_SECONDS, 1
        while True:
            try:
                result = access()
            except (FatalError, FileNotFoundError, MemoryError):
                raise
            except Exception as error:
                if not outages.may_pass(error):
                    raise outages.unusable(self.url, error) from error
                fact = f"{self.url} cannot be reached: {str(error).rstrip('.') or type(error).__name__}."
                if self.clock.now() > deadline:
                    raise OSError(f"{fact} That has lasted for {OUTAGE_SECONDS} s.") from error
                self.reporter.warn(STORAGE_AWAY, f"{fact} The worker keeps trying for {OUTAGE_SECONDS} s.")
            else:
                self.reporter.withdraw(STORAGE_AWAY)
                return result
            self.clock.sleep(delay)
            delay = min(MAX_DELAY_SECONDS, 2 * delay)
