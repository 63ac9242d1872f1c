"""Remembering the analysis of a function, for as long as its calls stay the same."""

import functools
from collections import OrderedDict
from typing import Any, NamedTuple

from virtualflow.backends.torch.rows.analysis.probe import Probe
from virtualflow.backends.torch.rows.analysis.verdict import analyse
from virtualflow.backends.torch.rows.division import Division, Way
from virtualflow.backends.torch.rows.watcher import Actor, Observer, Signature, Signer, Watcher
from virtualflow.backends.torch.step.side_effects import code_of
from virtualflow.core import runtime

REMEMBERED = 1024


class Analysed(NamedTuple):
    """The division of the runs that make the same calls."""

    division: Division
    numbers: list[Any]
    """The numbers of their signatures. One that has changed with no effect on the division is None.

    So a number that changes for the first time brings on an analysis, and a schedule or padding costs only one.
    """


Known = OrderedDict[tuple[Any, ...], Analysed]
"""It only saves time: an analysis of such a run gives the same again."""


class Planner:
    """Knows how one function is to be divided on one batch."""

    def __init__(self, probe: Probe, known: Known, is_scaled: bool = False) -> None:
        self._probe, self._known, self._is_scaled = probe, known, is_scaled
        self._division: Division | None = None
        batch, function = probe.batch, probe.function
        self._key = code_of(function), batch.rows, batch.virtual_nodes, is_scaled

    def run(self, division: Division, part: Any, actor: Actor, *observers: Observer) -> tuple[Any, Signature]:
        """Runs the function under a guard. Returns the loss and the run's signature."""
        batch = self._probe.batch
        rows = batch.rows if division.way is Way.WHOLE else batch.rows_of(self._probe.node)
        signer = Signer((tensor for tensor, _ in batch.row_axes(part)), rows)
        with Watcher(division.sites, actor, signer, *observers):
            loss = self._probe.function(part)
        if division.compiles:
            signer.note_graph(loss)
        return loss, signer.finish(loss)

    def recall(self, signature: Signature) -> Division | None:
        """Returns the division for a run with this signature, if it is known without an analysis."""
        key, numbers = (*self._key, signature.calls), signature.numbers
        if (known := self._known.get(key)) and self._division in (None, known.division):
            numbers = [old if old == new else None for old, new in zip(known.numbers, numbers, strict=True)]
            if numbers == known.numbers:
                self._division = known.division
        if self._division:
            self._known[key] = Analysed(self._division, numbers)
            self._known.move_to_end(key)
            if len(self._known) > REMEMBERED:
                self._known.popitem(last=False)
        return self._division

    def division(self, signature: Signature | None = None) -> Division:
        """Returns the division, after an analysis if need be. No node may be running."""
        self._division = (signature is not None and self.recall(signature)) or self._division
        self._division = self._division or analyse(self._probe, self._is_scaled)
        if signature is not None:
            self.recall(signature)
        return self._division


def warn_of_undivided(cause: str) -> None:
    """Tells the job's owner, once, that one node takes the whole batch."""
    _warn(runtime.current(), cause)


@functools.lru_cache(64)
def _warn(job: runtime.Runtime, cause: str) -> None:
    job.warn(
        "UndividedBatch",
        f"The function of vf.backward cannot be divided among virtual nodes, because of {cause}. One node takes the "
        "whole batch, so the result is a plain loop's, but more workers add no speed and more nodes save no memory.",
    )
