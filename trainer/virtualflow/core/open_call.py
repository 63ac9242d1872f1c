"""A `vf` call that its caller drives, one iteration at a time.

The elastic loop is written as a generator that yields a group wherever an iteration is to be run. It forms groups,
waits, catches up and loads state between two yields, and an error in an iteration is thrown into it at the yield.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from types import TracebackType
from typing import Self, TypeVar

from virtualflow.core.codec import Tree
from virtualflow.core.errors import FatalError
from virtualflow.core.task import NO_OVERLAP, Group, GroupWrapper, Interrupted, Overlap, Summands, Task, Total

T = TypeVar("T")

Iterations = Generator[Group, None, T]
"""Work that has its caller run an iteration in each group that it yields, and then returns a `T`."""


class OpenCall:
    """A call whose iterations are the body of a loop of the script's own, which cannot be rewound.

        with runtime.current().open(task, virtual_nodes) as call:
            for group in call:
                total = group.sum(partial(gradient, position.step))
                ...
        result = call.result

    The task's parts may be loaded whenever the next iteration is asked for, so the body must read its position from
    them. An iteration lasts until the next is asked for. The loop ends when the task is `done`, so a script that stops
    early must make it so, on every worker alike.

    Within an iteration nothing is loaded, the body may change the parts and the totals at any time, and no exchange
    raises `Interrupted`. A broken one is redone in another group before it returns, and a total's `words` may then lack
    those of other members. Until an exchange returns, its `compute` may be called for any virtual node, and again, as
    in a redo or an audit. It may also never be called, as on a newcomer that replays the group's results.
    """

    def __init__(self, iterations: Iterations[Tree]) -> None:
        self.result: Tree = None
        """What the task's `finish` has returned, on this worker or on those that ran the call."""
        self._iterations = iterations
        self._group: _Observed | None = None
        self._has_ended = False

    def next_iteration(self) -> Group | None:
        """Ends the iteration under way. Returns the group for the next one, or None when the call has ended."""
        if self._group and not self._group.has_exchanged:
            self._group.gather(lambda node: None)  # Members keep in step, and agree on a resize, only by exchanges.
        group = self._resume()
        self._group = _Observed(group) if group else None
        return self._group

    def __iter__(self) -> Iterator[Group]:
        return iter(self.next_iteration, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._has_ended:
            return
        if error:
            self._resume(error)
        elif self.next_iteration():
            self._resume(FatalError("The script has left a vf call's loop before its end, without ending the call."))

    def _resume(self, error: BaseException | None = None) -> Group | None:
        if self._has_ended:
            return None
        self._group, self._has_ended = None, True
        try:
            group = self._iterations.throw(error) if error else next(self._iterations)
        except StopIteration as end:
            self.result = end.value
            return None
        except RuntimeError as raised:
            if not (isinstance(error, StopIteration) and raised.__cause__ is error):
                raise
            raise error from None  # Python replaces a `StopIteration` that passes through a generator.
        self._has_ended = False
        return group


def run_to_end(task: Task, iterations: Iterations[Tree]) -> Tree:
    """Drives a call with the task's own `advance`, which can be broken off and run again. Returns the call's result."""
    call = OpenCall(iterations)
    error: BaseException | None = None
    while group := call._resume(error):
        try:
            task.advance(group)
            error = None
        except Interrupted as cause:
            # Its frames would keep the iteration's tensors alive while the next group forms.
            error, cause.__context__ = cause.with_traceback(None), None
        except BaseException as raised:
            error = raised
    return call.result


class _Observed(GroupWrapper):
    """A group that notes whether it has been used for an exchange."""

    has_exchanged = False

    def sum(
        self, compute: Callable[[int], Summands], words: Sequence[int] = (), overlap: Overlap = NO_OVERLAP
    ) -> Total:
        self.has_exchanged = True
        return self.inner.sum(compute, words, overlap)

    def gather(self, compute: Callable[[int], Tree]) -> list[Tree]:
        self.has_exchanged = True
        return self.inner.gather(compute)
