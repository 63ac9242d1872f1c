"""Showing a `vf.backward`'s batch, losses and gradients to the core's `Inspector`, for `virtualflow replay`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from virtualflow.backends.torch.data.nesting import children, is_dense
from virtualflow.backends.torch.export import export_weights
from virtualflow.backends.torch.loop.tally import Tally
from virtualflow.backends.torch.step.contributions import Sum
from virtualflow.backends.torch.step.step import Step
from virtualflow.core.audit.inspection import WHOLE_BATCH, Inspector
from virtualflow.core.checkpoint.weights import MODEL_PART
from virtualflow.core.task import NO_OVERLAP, GroupWrapper, Overlap, Part, Summands, Total


class Inspection(GroupWrapper):
    """Takes the place of a step's group, and passes on what each node adds to its sums.

    `phase` counts the iteration's calls of `vf.backward`. Each new batch is noted, and saved if that is wanted.
    """

    def __init__(self, inspector: Inspector, step: Step, tally: Tally, phase: int, weights: Part) -> None:
        super().__init__(step.group)
        step.group = self
        self._inspector, self._step, self._tally, self._phase = inspector, step, tally, phase
        self._scale = 1.0 if step.scale is None else float(step.scale)
        if tally.accumulates:
            inspector.note_accumulation(phase)
        if not tally.has_new_rows:
            return
        batch = step.batch
        examples = np.asarray(batch.example_indexes) if _are_numbers(batch.example_indexes, batch.rows) else None
        inspector.note_batch([batch.rows_of(node) for node in range(batch.virtual_nodes)], examples)
        if folder := inspector.save_in:
            if not phase:
                export_weights({MODEL_PART: weights.save()}, folder / "before.safetensors")
            inspector.save_batch(folder, dict(_named_arrays(batch.whole())))

    def sum(
        self, compute: Callable[[int], Summands], words: Sequence[int] = (), overlap: Overlap = NO_OVERLAP
    ) -> Total:
        def noting(node: int) -> Summands:
            summands = compute(node)
            self._note(node, *self._step.read(summands), float(self._step.weight) or 1.0)
            return summands

        return self.inner.sum(noting, words, overlap)

    def note_total(self, total: Sum, loss: torch.Tensor) -> None:
        self._note(WHOLE_BATCH, loss, self._tally.accumulated() or self._step.named_gradients(total), 1.0)

    def _note(self, node: int, loss: torch.Tensor, named: Iterable[tuple[str, torch.Tensor]], weight: float) -> None:
        gradients = ((name.rpartition(".")[0] or name, _values(each)) for name, each in reversed(list(named)))
        self._inspector.note_gradients(node, self._phase, float(loss) / weight, gradients, weight * self._scale)


def _are_numbers(indexes: Sequence[Any] | None, rows: int) -> bool:
    """A sampler may yield keys of any kind, and a `collate_fn` may drop or add rows."""
    return indexes is not None and len(indexes) == rows and all(isinstance(i, int | np.integer) for i in indexes)


def _values(gradient: torch.Tensor) -> np.ndarray:
    return _array((gradient.coalesce().values() if gradient.is_sparse else gradient).abs())


def _array(tensor: torch.Tensor) -> np.ndarray:
    is_foreign = tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float32, torch.float64)
    array: np.ndarray = (tensor.float() if is_foreign else tensor).numpy(force=True)
    return array


def _named_arrays(value: Any, name: str = "batch") -> Iterator[tuple[str, np.ndarray]]:
    """Yields what NumPy can load without unpickling, under names such as `batch/0` or `batch/labels`."""
    if (held := children(value)) is not None:
        for key, item in held.items():
            yield from _named_arrays(item, f"{name}/{key}")
    elif isinstance(value, torch.Tensor):
        yield from [(name, _array(value))] if is_dense(value) else ()
    elif isinstance(value, np.ndarray | list | tuple) and not (array := np.asarray(value)).dtype.hasobject:
        yield name, array
