"""Finding out, while the loop runs, whether a newcomer could be given its state."""

import time
from collections.abc import Callable

from virtualflow.backends.torch.loop.task import LoopTask

_ALWAYS = 3
"""This many epochs, and the first batches of this many passes, are checked whatever it costs."""
_SHARE = 0.005
"""Later checks take at most this share of the time."""


class Checks:
    """Stops a script whose state cannot travel as soon as that shows, and not at its first resize.

    A newcomer checks what it is given in any case, so a change that is missed here is never trained on.
    """

    def __init__(self, task: LoopTask, line: str) -> None:
        self._task, self._line = task, line
        self._epochs = self._passes = 0
        self._is_pass_noted = False
        self._not_before = 0.0

    def at_top(self, is_last: bool) -> None:
        self._epochs += 1
        if is_last:
            self._task.inventory.check_structure(self._line)
        elif 1 < self._epochs <= _ALWAYS + 1 or self._is_due():
            self._timed(lambda: self._task.variables.check(is_in_pass=False))

    def in_pass(self, batches: int) -> None:
        if not batches:
            self._passes += 1
            if is_noted := self._passes <= _ALWAYS or self._is_due():
                self._timed(self._task.variables.note_pass)
            self._is_pass_noted = is_noted
        elif self._is_pass_noted and batches.bit_count() == 1:
            is_early = batches <= 2 and self._passes <= _ALWAYS
            if is_early or self._is_due():
                self._timed(lambda: self._task.variables.check(is_in_pass=True))

    def forget_pass(self) -> None:
        self._is_pass_noted = False

    def _is_due(self) -> bool:
        return time.monotonic() >= self._not_before

    def _timed(self, check: Callable[[], None]) -> None:
        start = time.monotonic()
        self._task.inventory.check_structure(self._line)
        check()
        self._not_before = start + (time.monotonic() - start) / _SHARE
