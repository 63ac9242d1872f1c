"""When a group should wait for a newcomer that is behind it in the script.

A newcomer skips finished calls, but has to run the code between them, which takes it as long as it took the group. So
if the script spends most of its time there, the newcomer gains slowly, or never.
"""

from typing import NamedTuple

OBSERVED_SECONDS = 10
SHORT_PAUSE_SECONDS = 300
MANY_CALLS = 10


class Chase(NamedTuple):
    """How far a newcomer and its group are at one moment."""

    seconds: float
    passed: int
    """How many calls the newcomer has passed."""
    finished: int
    """How many calls the group has finished."""


def group_should_wait(first: Chase, now: Chase) -> bool:
    seconds, passed, finished = (after - before for before, after in zip(first, now, strict=True))
    if seconds < OBSERVED_SECONDS or not passed or 2 * finished <= passed or now.passed >= now.finished:
        return False
    pause = (now.finished - now.passed) * seconds / passed
    return pause <= SHORT_PAUSE_SECONDS or (passed >= MANY_CALLS and finished >= 0.9 * passed)
