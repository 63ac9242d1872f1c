"""A step whose nodes meet in the middle, as for batch norm over the whole batch, or a Dice loss."""

from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from virtualflow.backends.torch.rows.division import Division
from virtualflow.backends.torch.rows.planner import Planner
from virtualflow.backends.torch.rows.totals import Totals
from virtualflow.backends.torch.rows.turns import BufferCopies, Owner, Owners, Turns
from virtualflow.backends.torch.rows.watcher import Signature, Watcher
from virtualflow.backends.torch.step.contributions import Sum
from virtualflow.backends.torch.step.gradients import Gradient
from virtualflow.backends.torch.step.step import Step
from virtualflow.core.codec import Tree
from virtualflow.core.errors import FatalError
from virtualflow.core.task import Summands

_DONE, _STALE = "done", "stale"


class _End(NamedTuple):
    loss: torch.Tensor
    gradients: list[Gradient] | None
    """None if the backward pass is still to be run, since it needs no meeting."""
    signature: Signature | None


class Meetings:
    """Each meeting is one exchange, and the gradients' sum follows the last.

    A node's run is a function of its rows and of the earlier meetings' results. So a node that this worker has not been
    running, as after a resize in the middle of the step or for an audit, is run from its start with those results.
    """

    def __init__(self, step: Step, division: Division, planner: Planner, guard: int | None) -> None:
        """`guard` is the node that checks the division, or None if that was worked out for this very step."""
        self._step, self._division, self._planner, self._guard = step, division, planner, guard
        self._copies = BufferCopies(step.modules)
        self._owners: Owners = {}
        self._held: list[np.ndarray] = []
        self._runs: dict[int, tuple[Turns[_End], int]] = {}
        """For each node, its run and the number of the meeting at which that waits."""

    def sum(self) -> Sum | None:
        """Returns the total, or None if the division does not fit what the nodes have done."""
        try:
            while True:
                said = self._step.group.gather(partial(self._message, len(self._held)))
                messages: list[Any] = [each for each in said if each is not None]
                if all(isinstance(each, str) and each == _DONE for each in messages):
                    return self._step.sum(self._contribution)
                if any(isinstance(each, str) for each in messages):
                    return None
                if len({(place, part.shape) for place, part in messages}) > 1:
                    return None
                self._held.append(np.stack([part for _, part in messages]))
        finally:
            for run, _ in self._runs.values():
                run.abandon()

    def _message(self, meeting: int, node: int) -> Tree:
        if not self._step.batch.rows_of(node):
            return None
        try:
            if message := self._reach(node, meeting):
                return message
        except FatalError:
            raise
        except Exception:
            if self._guard is None or self._planner.division() == self._division:
                raise
            return _STALE
        end = self._runs[node][0].result
        assert end
        return _STALE if node == self._guard and self._planner.division(end.signature) != self._division else _DONE

    def _reach(self, node: int, meeting: int) -> Any:
        """Runs a node up to a meeting, and returns its message."""
        run, reached = self._runs.get(node, (None, meeting))
        if not run or reached >= meeting:
            if run:
                run.abandon()
            work = partial(self._work, node, self._step.batch.part(node))
            run, reached = Turns(work, self._step.context, self._copies), -1
        self._runs[node] = run, meeting
        for earlier in range(reached, meeting):
            message = run.advance(self._held[earlier] if earlier >= 0 else None)
        return message

    def _work(self, node: int, part: Any, wait: Callable[[Any], Any]) -> _End:
        step, division, signature = self._step, self._division, None
        share = Fraction(step.batch.rows_of(node), step.batch.rows)
        totals = Totals(lambda place, part: wait([place, part]), share, division.feeds_back)
        owner = Owner(self._owners, (tensor for tensor, _ in step.batch.row_axes(part)))
        step.context.seed(node)
        if node == self._guard:
            loss, signature = self._planner.run(division, part, totals, owner)
        else:
            with Watcher(division.sites, totals, owner):
                loss = step.function(part)
        step.check(loss)
        return _End(loss, step.gradients(loss, float(share)) if division.feeds_back else None, signature)

    def _contribution(self, node: int) -> Summands:
        step = self._step
        if not (rows := step.batch.rows_of(node)):
            return step.nothing()
        if node not in self._runs or self._runs[node][1] != len(self._held):
            self._reach(node, len(self._held))
        run, _ = self._runs.pop(node)
        assert run.result
        with step.node(node):
            self._copies.install(run.buffers)
            return step.contribution(run.result.loss, rows / step.batch.rows, gradients=run.result.gradients)
