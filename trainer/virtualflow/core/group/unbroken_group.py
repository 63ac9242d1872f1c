"""A group whose exchanges never fail, for an iteration that cannot be broken off and run again."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from virtualflow.core.codec import Tree
from virtualflow.core.group.results import Result
from virtualflow.core.task import NO_OVERLAP, Group, GroupWrapper, Interrupted, Overlap, Summands, Total

T = TypeVar("T", bound=Result)


class UnbrokenGroup(GroupWrapper):
    """When an exchange breaks, it is redone in the group that `replace` returns, and so are the iteration's later ones.

    Sums follow a fixed tree over the virtual nodes, so any group gets the same bits, even one of this worker alone.
    `replace` is told the cause of the break, and `on_result` gets each exchange's result before the caller does.
    """

    def __init__(
        self,
        group: Group,
        replace: Callable[[Interrupted], Group],
        on_result: Callable[[Result], None] = lambda result: None,
    ) -> None:
        super().__init__(group)
        self.cause: Interrupted | None = None
        """Why the last broken exchange broke, or None if none has."""
        self._replace, self._on_result = replace, on_result

    def sum(
        self, compute: Callable[[int], Summands], words: Sequence[int] = (), overlap: Overlap = NO_OVERLAP
    ) -> Total:
        return self._exchange(lambda group: group.sum(compute, words, overlap))

    def gather(self, compute: Callable[[int], Tree]) -> list[Tree]:
        return self._exchange(lambda group: group.gather(compute))

    def _exchange(self, exchange: Callable[[Group], T]) -> T:
        while True:
            try:
                result = exchange(self.inner)
            except Interrupted as cause:
                # Its frames would keep the exchange's tensors alive.
                self.cause, cause.__context__ = cause.with_traceback(None), None
            else:
                self._on_result(result)
                return result
            self.inner = self._replace(self.cause)
