import pytest

from virtualflow.core.errors import FatalError
from virtualflow.core.host.clock import Clock
from virtualflow.core.host.reporter import Reporter
from virtualflow.core.storage.retry import OUTAGE_SECONDS, StorageRetry


class SkippingClock(Clock):
    def __init__(self):
        self.sleeps = []

    def now(self):
        return sum(self.sleeps)

    def sleep(self, seconds):
        self.sleeps.append(seconds)


@pytest.fixture
def retry():
    return StorageRetry("s3://bucket", clock := SkippingClock(), Reporter(0, clock))


def failing(error, times=10**6, look=lambda: None):
    errors = iter(range(times))

    def access():
        look()
        for _ in errors:
            raise error
        return "result"

    return access


def test_an_outage_is_waited_out_on_the_hosts_clock_with_a_warning_while_it_lasts(retry):
    seen = []
    assert retry(failing(ConnectionError("no route"), 6, lambda: seen.extend(retry.reporter.report().warnings)))
    assert retry.clock.sleeps == [1, 2, 4, 8, 10, 10]
    assert len(seen) == 6 and "s3://bucket cannot be reached: no route." in seen[0].message
    assert retry.reporter.report().warnings == []


def test_an_outage_that_lasts_ends_as_a_crash(retry):
    with pytest.raises(OSError, match=f"TimeoutError. That has lasted for {OUTAGE_SECONDS} s"):
        retry(failing(TimeoutError()))
    assert OUTAGE_SECONDS < retry.clock.now() <= OUTAGE_SECONDS + 10


@pytest.mark.parametrize(
    ("error", "raised"),
    [(PermissionError, FatalError), (FileNotFoundError, FileNotFoundError), (KeyboardInterrupt, KeyboardInterrupt)],
)
def test_other_errors_are_not_tried_again(retry, error, raised):
    with pytest.raises(raised):
        retry(failing(error()))
    assert retry.clock.sleeps == []
