"""Remembering the analysis of a function, for as long as its calls stay the same."""

import functools
from collections import OrderedDict
from typing import Any

from virtualflow.backends.torch.rows.analysis.probe import Probe
from virtualflow.backends.torch.rows.analysis.verdict import analyse
from virtualflow.backends.torch.rows.division import Division
from virtualflow.backends.torch.rows.watcher import Actor, Observer, Signature, Watcher
from virtualflow.core import runtime

REMEMBERED = 1024

Known = OrderedDict[tuple[Any, ...], Division]
"""Divisions by the signature of a run. They only save time: an analysis of such a run gives the same again."""


class Planner:
    """Knows how one function is to be divided on one batch."""

    def __init__(self, probe: Probe, known: Known, is_scaled: bool = False) -> None:
        self._probe, self._known, self._is_scaled = probe, known, is_scaled
        self._division: Division | None = None
        batch, function = probe.batch, probe.function
        self._key = getattr(function, "__code__", type(function)), batch.rows, batch.virtual_nodes, is_scaled

    def run(self, division: Division, part: Any, actor: Actor, *observers: Observer) -> tuple[Any, int]:
        """Runs the function under a guard. Returns the loss and the run's signature."""
        signature = Signature(tensor for tensor, _ in self._probe.batch.row_axes(part))
        with Watcher(division.sites, actor, signature, *observers):
            loss = self._probe.function(part)
        if division.compiles:
            signature.note_graph(loss)
        return loss, signature.finish(loss)

    def recall(self, signature: int) -> Division | None:
        """Returns the division for a run with this signature, if it is known without an analysis."""
        self._division = self._division or self._known.get((*self._key, signature))
        if self._division:
            self._known[*self._key, signature] = self._division
            self._known.move_to_end((*self._key, signature))
            if len(self._known) > REMEMBERED:
                self._known.popitem(last=False)
        return self._division

    def division(self, signature: int | None = None) -> Division:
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
