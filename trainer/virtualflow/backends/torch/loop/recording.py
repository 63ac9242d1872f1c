"""The record of a loop's steps, in the rows that `core.audit.step_statistics` describes.

A step is measured on its device while it runs, and its row is fetched once, at its end.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from virtualflow.backends.torch.internals.foreach import norms_of
from virtualflow.backends.torch.loop.inspection import Inspection
from virtualflow.backends.torch.loop.tally import Tally
from virtualflow.backends.torch.state.inventory import Inventory
from virtualflow.backends.torch.step.contributions import Sum
from virtualflow.backends.torch.step.step import Step
from virtualflow.core import runtime
from virtualflow.core.audit.data_checksum import ChecksummingGroup, batch_checksum
from virtualflow.core.audit.step_statistics import SAMPLE, WHOLE_NORM, RowReader, choose_watched, norm_stride
from virtualflow.core.task import Part, StepRecord

_MOST_RATES = 2
_SAMPLED_GRADIENTS = 4
"""A step's checksum takes values from this many gradients. It also takes the norm, which covers the others."""
_CACHE_LINE = 16
"""A line of the processor's cache holds so many float32 values."""
_reader = functools.lru_cache(16)(RowReader)
_stride = functools.lru_cache(1024)(norm_stride)


class _Measured(NamedTuple):
    """What one `vf.backward` adds to its step's record."""

    values: torch.Tensor
    data: int


class Recording:
    """Measures each `vf.backward` in a job, and keeps the steps' records until the core takes them."""

    def __init__(self, inventory: Inventory, weights: Part) -> None:
        self.dry_runs: dict[str, Callable[[], None]] = {}
        """For each function of the latest step, what runs one of its virtual nodes again and changes nothing."""
        self._inventory, self._weights = inventory, weights
        self._optimizers = dict(list(inventory.optimizers.items())[:_MOST_RATES])
        rates = [f"{name}'s learning rate" for name in self._optimizers]
        self.watched = choose_watched([name for name, each in inventory.parameters.items() if _is_plain(each)], rates)
        self._parameters = self.watched[: len(self.watched) - len(rates)]
        self._views: tuple[list[int], list[torch.Tensor]] = [], []
        """The watched parameters' addresses, and views of their first values, which last while the addresses do."""
        self._before: list[torch.Tensor] = []
        self._rates: list[float | torch.Tensor] = []
        self._sizes: tuple[int, ...] = ()
        self._measured: list[_Measured] = []
        self._records: list[StepRecord] = []

    def follow(self, step: Step, tally: Tally, dry_run: Callable[[], None]) -> Callable[[Sum, torch.Tensor], None]:
        """Is called before a step's sums. Returns what takes the total and the loss, before the script gets them."""
        if not self._measured:
            self.dry_runs.clear()
            self._sample_variables()
        self.dry_runs[getattr(step.function, "__qualname__", "")] = dry_run
        step.group = group = ChecksummingGroup(step.group, step.batch.checksum)
        inspector = runtime.current().inspector
        inspection = inspector and Inspection(inspector, step, tally, len(self._measured), self._weights)

        def note(total: Sum, loss: torch.Tensor) -> None:
            assert tally.loss is not None
            if (accumulated := [each for _, each in tally.accumulated()]) and self._measured:
                self._measured[-1].values[1] = 0  # This call's norm includes that one's gradient.
            self._measured.append(
                _Measured(_measure(tally.loss, accumulated or total.gradients, step.scale), group.checksum)
            )
            if inspection:
                inspection.note_total(total, loss)

        return note

    def end_step(self, number: int) -> None:
        """Makes the record of the step with this number, if the iteration has had any `vf.backward`."""
        measured, self._measured = self._measured, []
        if not measured:
            return
        rates = np.array([float(rate) for rate in self._rates], np.float32)
        pieces = [np.zeros(1, np.float32), *map(_fetch, self._before), rates, *(_fetch(m.values) for m in measured)]
        reader = _reader(self._sizes, tuple(len(each.values) for each in measured))
        data = batch_checksum(each.data for each in measured)
        self._records += reader.records(number, np.concatenate(pieces)[None], [data])

    def take(self) -> list[StepRecord]:
        taken, self._records = self._records, []
        return taken

    def _sample_variables(self) -> None:
        parameters = [self._inventory.parameters[name] for name in self._parameters]
        if (addresses := [each.data_ptr() for each in parameters]) != self._views[0]:
            self._views = addresses, [_first(each.detach()) for each in parameters]
        samples = self._views[1]
        self._before = [_joined(samples, samples[0].device)] if samples else []
        rates = [each.param_groups[0].get("lr") or 0.0 for each in self._optimizers.values()]
        self._rates = [rate.detach().clone() if isinstance(rate, torch.Tensor) else rate for rate in rates]
        self._sizes = *(each.numel() for each in samples), *[1] * len(rates)


def _is_plain(parameter: torch.Tensor) -> bool:
    """Whether a parameter is trained, and its values can be read as they lie in memory."""
    if type(parameter) not in (torch.Tensor, torch.nn.Parameter) or parameter.layout is not torch.strided:
        return False
    return parameter.requires_grad and parameter.is_floating_point() and parameter.numel() > 0


def _measure(loss: torch.Tensor, gradients: Sequence[torch.Tensor | None], scale: torch.Tensor | None) -> torch.Tensor:
    """Returns the loss, the gradients' norm, and the first values of some gradients."""
    with torch.no_grad():
        dense = [_as_dense(each) for each in gradients if each is not None]
        by_length: dict[int, list[torch.Tensor]] = {}
        for each in dense:
            by_length.setdefault(length if (length := each.numel()) > WHOLE_NORM else 0, []).append(each)
        parts = [*norms_of(by_length.pop(0, [])), *map(_sampled_norm, by_length.values())]
        norm = torch.linalg.vector_norm(torch.stack(_on(loss.device, parts)))
        head = [loss.reshape(1), (norm if scale is None else norm / scale).reshape(1)]
        return _joined([*head, *map(_first, dense[:: -(-len(dense) // _SAMPLED_GRADIENTS)])], loss.device)


def _as_dense(gradient: torch.Tensor) -> torch.Tensor:
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    return torch.view_as_real(values) if values.is_complex() else values


def _sampled_norm(gradients: list[torch.Tensor]) -> torch.Tensor:
    """Estimates the joint norm of gradients that have the same length, as those of a model's layers often do."""
    first = gradients[0]
    stride = _stride(first.numel())
    count = first.numel() // stride
    form: tuple[Sequence[int], Sequence[int]] = (count,), (stride,)
    if first.is_cpu and stride < 4 * _CACHE_LINE:
        # Single values this close together would bring much of the gradient into the cache. Whole lines are cheaper.
        form = (count // _CACHE_LINE, _CACHE_LINE), (stride * _CACHE_LINE, 1)
    sample = torch.cat(_on(first.device, [each.as_strided(*form) for each in gradients]))
    norm: torch.Tensor = torch.linalg.vector_norm(sample) * math.sqrt(stride)
    return norm


def _first(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the first values in memory, since to flatten a channels-last tensor would copy it."""
    return tensor.as_strided((min(tensor.numel(), SAMPLE),), (1,))


def _joined(vectors: list[torch.Tensor], device: torch.device) -> torch.Tensor:
    return torch.cat(_on(device, vectors)).float()


def _on(device: torch.device, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [each if each.device == device else each.to(device) for each in tensors]


def _fetch(vector: torch.Tensor) -> np.ndarray:
    array: np.ndarray = vector.numpy(force=True)
    return array
