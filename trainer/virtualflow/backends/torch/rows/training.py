"""The whole batch's loss and gradients, for `vf.backward`.

A step starts with the division that the last one had, which is part of the call's state. The first node runs under a
guard, and tells the others through the step's own exchange if the function now needs another. The step is then made
again. So its bits follow from the analysis of this step's function, and never from what a worker remembers.
"""

from collections import OrderedDict
from collections.abc import MutableMapping
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch

from virtualflow.backends.torch.internals import tracing
from virtualflow.backends.torch.rows.analysis.probe import Probe
from virtualflow.backends.torch.rows.counts import Count, Counter
from virtualflow.backends.torch.rows.division import ANY_TOKEN_MEAN, Division, Form, Way, from_text
from virtualflow.backends.torch.rows.meetings import Meetings
from virtualflow.backends.torch.rows.planner import Known, Planner, warn_of_undivided
from virtualflow.backends.torch.rows.watcher import Signature, Watcher
from virtualflow.backends.torch.step.contributions import Sum
from virtualflow.backends.torch.step.step import Step
from virtualflow.core.errors import FatalError
from virtualflow.core.task import Summands

known: Known = OrderedDict()


class Outcome(NamedTuple):
    """What `Step.deposit` takes."""

    total: Sum
    factor: float | None = None


def whole_batch_sum(step: Step, notes: MutableMapping[str, Any], key: str) -> Outcome:
    """Returns the sum that a plain loop would have got. The last division is kept in `notes[key]`."""
    batch = step.batch
    if batch.is_side_by_side:
        return Outcome(step.sum(partial(_own_batch, step)))
    first = next((node for node in range(batch.virtual_nodes) if batch.rows_of(node)), 0)
    if batch.rows_of(first) == batch.rows:
        return Outcome(step.sum(partial(_undivided, step, first, partial(batch.part, first))))
    probe = Probe(step.function, batch, first, partial(step.node, first), step.modules)
    planner = Planner(probe, known, is_scaled=step.scale is not None)
    division = from_text(notes[key]) if key in notes else None
    if not division or not (outcome := _attempt(step, division, planner, first, is_sure=False)):
        notes[key] = step.group.gather(lambda node: planner.division().to_text() if node == first else None)[first]
        division = from_text(notes[key])
        assert division
        outcome = _attempt(step, division, planner, first, is_sure=True)
    if division.way is Way.WHOLE:
        step.refuse_side_effects()  # The warning promises a plain loop's result.
        warn_of_undivided(division.cause)
    # The nodes have gone different ways, as when only some have selected anything, or no node has a token.
    return outcome or Outcome(step.sum(partial(_undivided, step, first, batch.whole)))


def _own_batch(step: Step, node: int) -> Summands:
    if not step.batch.rows_of(node):
        return step.nothing()
    rows = step.batch.part(node)
    with step.node(node):
        return step.contribution(step.function(rows))


def _undivided(step: Step, first: int, load: Any, node: int) -> Summands:
    if node != first or not step.batch.rows:
        return step.nothing()
    rows = load()
    with step.node(node, whole=True):
        return step.contribution(step.function(rows))


def _attempt(step: Step, division: Division, planner: Planner, first: int, is_sure: bool) -> Outcome | None:
    """Makes the step with a division, and returns None if that does not fit. One that `is_sure` is not checked."""
    with tracing.uncompiled() if division.eager else nullcontext():
        if division.way is Way.MEET:
            total = Meetings(step, division, planner, None if is_sure else first).sum()
            return total and Outcome(total)
        return _Apart(step, division, planner, first, is_sure).sum()


class _Apart:
    """A step with one exchange, in which each node that has rows runs the function by itself.

    Beside its loss a node gives whether the division is stale. If nodes are weighted by a count, it gives that too, and
    the first node adds what the gradients have been divided by for the time being, and the divisor's floor and offset.
    """

    def __init__(self, step: Step, division: Division, planner: Planner, first: int, is_sure: bool) -> None:
        self._step, self._division, self._planner, self._first, self._is_sure = step, division, planner, first, is_sure
        self._is_whole = division.way is Way.WHOLE
        self._form, self._place = division.form, division.count
        self._numbers = 5 if self._place else 1

    def sum(self) -> Outcome | None:
        total = self._step.sum(self._compute, self._numbers)
        is_stale, *counted = total.numbers.tolist()
        if is_stale or not counted:
            return None if is_stale else Outcome(total)
        count, assumed, floor, offset = counted
        if not (divisor := (max(count, floor) if floor else count) + offset):
            return None
        return Outcome(total, None if divisor == assumed else assumed / divisor)

    def _compute(self, node: int) -> Summands:
        step, planner = self._step, self._planner
        if (node != self._first) if self._is_whole else not step.batch.rows_of(node):
            return step.nothing()
        if not self._is_whole and node in step.group.nodes[:1]:
            step.batch.prepare(step.group.nodes)
        while True:
            part, counter = step.batch.whole() if self._is_whole else step.batch.part(node), Counter()
            with step.node(node, self._is_whole):
                try:
                    loss, signature = self._run(node, part, counter)
                except FatalError:
                    raise
                except Exception as error:
                    failure: Exception | None = error
                else:
                    if signature is None or planner.recall(signature) == self._division:
                        return self._contribution(node, loss, counter)
                    failure = loss = None
            # The analysis runs the function itself, so this node starts again afterwards.
            if failure and (self._is_sure or planner.division() == self._division):
                raise failure
            if failure or planner.division(signature) != self._division:
                with step.node(node):
                    return self._stale()

    def _run(self, node: int, part: Any, counter: Counter) -> tuple[Any, Signature | None]:
        division = self._division
        # A mode can change which kernels PyTorch takes, so the first node has one even if nothing is to be checked.
        if node == self._first:
            loss, signature = self._planner.run(division, part, counter)
            if self._is_sure:
                self._planner.recall(signature)
            return loss, None if self._is_sure else signature
        # Code is compiled anew for each set of modes.
        with Watcher(division.sites, counter) if division.sites or division.compiles else nullcontext():
            return self._step.function(part), None

    def _contribution(self, node: int, loss: torch.Tensor, counter: Counter) -> Summands:
        step, rows = self._step, self._step.batch.rows_of(node)
        if not self._place:
            return step.contribution(loss, rows / step.batch.rows if self._form is Form.MEAN else 1.0, [0])
        step.check(loss)
        if self._division.counts_in_graph and (found := tracing.token_count(loss)):
            counter.counts[ANY_TOKEN_MEAN] = Count(*found)
        if not (count := counter.counts.get(self._place)):
            return self._stale()
        number, value = count.number, None
        if isinstance(number, torch.Tensor):
            number = number.item() if number.is_cpu else number.to(step.dtype)
        assumed = count.most * step.batch.rows / rows if self._form is Form.TOKENS else step.batch.rows
        weight = (1 if self._form is Form.QUOTIENT else number) / (assumed or 1)
        if self._division.counts_in_graph and (isinstance(number, torch.Tensor) or not number):
            # Such a node's gradients are zero, but its loss is NaN.
            value = torch.where(torch.as_tensor(number == 0), 0, loss.detach() * weight)
        constants = (assumed or 1, count.floor, count.offset) if node == self._first else (0, 0, 0)
        return step.contribution(loss, weight, [0, number, *constants], value)

    def _stale(self) -> Summands:
        return self._step.contribution(torch.zeros(()), numbers=[1] + [0] * (self._numbers - 1))
