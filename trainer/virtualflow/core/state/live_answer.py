"""The result of `vf.is_chief()`, which scripts keep in a variable although the chief can change."""

import os
from collections.abc import Callable
from typing import Self


class LiveAnswer(int):
    """A yes or no that is asked for again whenever it is tested. As a number, it stays what it was when it was made."""

    _ask: Callable[[], bool]
    _process: int

    def __new__(cls, ask: Callable[[], bool]) -> Self:
        answer = super().__new__(cls, ask())
        answer._ask, answer._process = ask, os.getpid()
        return answer

    def __bool__(self) -> bool:
        # A forked child has none of the worker's threads, so it cannot ask.
        return self._ask() if os.getpid() == self._process else self == 1

    def __repr__(self) -> str:
        return repr(self == 1)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[type[bool], tuple[int]]:
        return bool, (int(self),)
