"""Waiting for storage that cannot be reached."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import tenacity

from virtualflow.core.errors import FatalError
from virtualflow.core.host.clock import Clock
from virtualflow.core.host.reporter import Reporter
from virtualflow.core.storage import outages
from virtualflow_api.messages import STORAGE_AWAY

T = TypeVar("T")

OUTAGE_SECONDS = 600
MAX_DELAY_SECONDS = 10
BACKOFF = tenacity.wait_exponential(max=MAX_DELAY_SECONDS)
_PASSED_ON = (FatalError, FileNotFoundError, MemoryError)


@dataclass
class StorageRetry:
    """Retries an access to the storage at `url`, and keeps a warning in the worker's report while it waits."""

    url: str
    clock: Clock
    reporter: Reporter

    def __call__(self, access: Callable[[], T]) -> T:
        """Returns what `access` returns, and repeats it while it fails in a way that may pass.

        An outage that outlasts `OUTAGE_SECONDS` raises `OSError`, so the worker crashes and is started again. An error
        that cannot pass raises `FatalError`, except for `FileNotFoundError` and `MemoryError`, which pass through.
        """
        deadline = self.clock.now() + OUTAGE_SECONDS
        retrying = tenacity.Retrying(
            sleep=self.clock.sleep,
            wait=BACKOFF,
            retry=tenacity.retry_if_exception(_is_outage),
            stop=lambda attempt: self.clock.now() > deadline,
            before_sleep=self._warn,
            reraise=True,
        )
        try:
            result = retrying(access)
        except _PASSED_ON:
            raise
        except Exception as error:
            if outages.may_pass(error):
                raise OSError(f"{self._describe(error)} That has lasted for {OUTAGE_SECONDS} s.") from error
            raise outages.unusable(self.url, error) from error
        self.reporter.withdraw(STORAGE_AWAY)
        return result

    def _warn(self, attempt: tenacity.RetryCallState) -> None:
        error = attempt.outcome and attempt.outcome.exception()
        self.reporter.warn(STORAGE_AWAY, f"{self._describe(error)} The worker keeps trying for {OUTAGE_SECONDS} s.")

    def _describe(self, error: object) -> str:
        return f"{self.url} cannot be reached: {str(error).rstrip('.') or type(error).__name__}."


def _is_outage(error: BaseException) -> bool:
    return isinstance(error, Exception) and not isinstance(error, _PASSED_ON) and outages.may_pass(error)
