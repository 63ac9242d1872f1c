"""Inspecting one training step for `virtualflow replay`: each virtual node's loss, gradients and errors."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from virtualflow.core.mapping.mapping import node_examples
from virtualflow.core.protocol.replay_messages import Gradients, NodeGradients
from virtualflow.core.task import NO_OVERLAP, Group, GroupWrapper, Overlap, Summands, Total

WHOLE_BATCH = -1
"""This takes the place of a node's index, for the sums of all nodes."""
MAX_ERROR = 300


class _NodesFailed(Exception):
    """Ends a step in which some virtual nodes have raised errors, once those are noted."""


def _break_off() -> NoReturn:
    raise _NodesFailed from None


class _EachNodeTried(GroupWrapper):
    """A group that, when a sum fails, runs each node again to find all those that raise an error."""

    def __init__(self, group: Group, errors: dict[int, str], end: Callable[[], NoReturn]) -> None:
        super().__init__(group)
        self._errors, self._end = errors, end

    def sum(
        self, compute: Callable[[int], Summands], words: Sequence[int] = (), overlap: Overlap = NO_OVERLAP
    ) -> Total:
        try:
            return self.inner.sum(compute, words, overlap)
        except Exception:
            for node in self.nodes:
                try:
                    compute(node)
                except Exception as error:
                    lines = str(getattr(error, "message", error)).split("[[")[0].strip().splitlines()
                    self._errors[node] = f"{type(error).__name__}: {lines[-1].strip()[:MAX_ERROR] if lines else ''}"
            if self._errors:
                self._end()
            raise


class Inspector:
    """Collects what a back end notes about one step, and sums it up in `findings`."""

    def __init__(self, virtual_nodes: int, save_in: Path | None = None) -> None:
        self.save_in = save_in
        """The folder in which the back end is to save the batch, and the weights before the step."""
        self._virtual_nodes = virtual_nodes
        self._rows = [range(0)] * virtual_nodes
        self._examples: np.ndarray | None = None
        self._errors: dict[int, str] = {}
        self._batches: list[tuple[list[range], np.ndarray | None]] = []
        """The nodes' rows and the examples of each batch of the step, the last of which is the present one."""
        self._accumulating: set[int] = set()
        self._losses: dict[int, dict[int, float]] = defaultdict(dict)
        """The losses, by node and by phase."""
        self._squares: dict[int, dict[int, dict[str, float]]] = defaultdict(dict)
        """The squared gradient norms, by node, by phase, and by layer in the order of the backward pass."""

    def run(self, step: Callable[[Group], object], group: Group) -> None:
        """Runs the step. Errors of virtual nodes end it, and become findings."""
        with contextlib.suppress(_NodesFailed):
            step(self.around(group, _break_off))

    def around(self, group: Group, end: Callable[[], NoReturn]) -> Group:
        """Returns the group for the step. If virtual nodes raise errors, it notes them and calls `end`."""
        return _EachNodeTried(group, self._errors, end)

    def note_batch(self, rows: int | Sequence[int], examples: np.ndarray | None) -> None:
        """Takes the batch's count of rows, or each node's, and their indexes in the data if any.

        Call this first, and again before each further batch of the step.
        """
        if isinstance(rows, Sequence):
            self._rows = [range(start, stop) for start, stop in pairwise(accumulate(rows, initial=0))]
        else:
            self._rows = [node_examples(rows, self._virtual_nodes, node) for node in range(self._virtual_nodes)]
        self._examples = examples
        self._batches.append((self._rows, examples))

    def note_accumulation(self, phase: int) -> None:
        """Notes that a phase's loss adds to the loss before it. Otherwise it takes that one's place.

        The gradients of the `WHOLE_BATCH` in such a phase must be the accumulated ones.
        """
        self._squares[WHOLE_BATCH].pop(phase - 1, None)
        self._accumulating.add(phase)

    def rows(self, node: int) -> range:
        """Returns the rows of the batch that a virtual node has."""
        return self._rows[node]

    @property
    def nodes_with_rows(self) -> list[int]:
        return [node for node in range(self._virtual_nodes) if self.rows(node)]

    def share(self, node: int) -> float:
        """Returns the fraction of the batch that a virtual node has."""
        return 1 if node == WHOLE_BATCH else len(self.rows(node)) / self._rows[-1].stop

    def note_gradients(
        self, node: int, phase: int, loss: float, gradients: Iterable[tuple[str, np.ndarray]], scale: float = 1
    ) -> None:
        """Takes what a node, or the `WHOLE_BATCH`, has computed for the step's exchange with the index `phase`.

        Each gradient comes with its layer's name, in the order of the backward pass. Divided by `scale`, it must be
        what the node's rows would give as a batch of their own.
        """
        squares: dict[str, float] = defaultdict(float)
        for layer, gradient in gradients:
            norm = float(np.linalg.norm(gradient.astype(np.float64))) / scale
            squares[layer] += norm * norm
        self._losses[node][phase], self._squares[node][phase] = loss, squares

    def save_batch(self, folder: Path, arrays: Mapping[str, np.ndarray]) -> None:
        """Writes the batch's arrays to `batch.npz`, with each row's virtual node and its index in the data.

        A step's further batches go to `batch-2.npz` and so on.
        """
        nodes = np.array([node for node in range(self._virtual_nodes) for _ in self.rows(node)])
        contents: dict[str, Any] = {**arrays, "virtual_node": nodes}
        if self._examples is not None:
            contents["examples"] = self._examples
        number = len(self._batches)
        np.savez(folder / (f"batch-{number}.npz" if number > 1 else "batch.npz"), **contents)

    def findings(self) -> dict[str, Any]:
        """Returns the fields `batch` and `virtual_nodes` of a `StepInspection`."""

        def of_node(node: int) -> NodeGradients:
            count = sum(len(rows[node]) for rows, _ in self._batches)
            known = [each[rows[node].start : rows[node].stop] for rows, each in self._batches if each is not None]
            examples = np.concatenate(known).tolist() if known and len(known) == len(self._batches) else None
            return NodeGradients(
                **dict(self._gradients(node)), rows=count, examples=examples, error=self._errors.get(node)
            )

        return {"batch": self._gradients(WHOLE_BATCH), "virtual_nodes": list(map(of_node, range(self._virtual_nodes)))}

    def _gradients(self, node: int) -> Gradients:
        if node in self._errors or (node == WHOLE_BATCH and self._errors):
            return Gradients(loss=math.nan, gradient_norm=math.nan, layer=None, layer_norm=math.nan)
        squares: dict[str, float] = defaultdict(float)
        for layer, value in (item for phase in self._squares[node].values() for item in phase.items()):
            squares[layer] += value
        broken = (layer for layer, value in squares.items() if not math.isfinite(value))
        worst = next(broken, None) or max(squares, key=squares.__getitem__, default=None)
        norm, own = math.sqrt(sum(squares.values())), math.sqrt(squares[worst]) if worst else 0
        loss = 0.0
        for phase, value in self._losses[node].items():
            loss = loss + value if phase in self._accumulating else value
        return Gradients(loss=loss, gradient_norm=norm, layer=worst, layer_norm=own)
