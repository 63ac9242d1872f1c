"""Running a function only to trace it, in such a way that nothing that the script can see is changed."""

import gc
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from virtualflow.backends.torch.data.batch import Batch
from virtualflow.backends.torch.data.nesting import mapped
from virtualflow.backends.torch.internals import tracing
from virtualflow.backends.torch.rows.analysis.lengths import len_through_size
from virtualflow.backends.torch.rows.analysis.recorder import Recorder
from virtualflow.backends.torch.rows.analysis.texts import with_watched_texts
from virtualflow.backends.torch.rows.analysis.trace import Trace
from virtualflow.backends.torch.step.buffers import SMALL
from virtualflow.backends.torch.step.side_effects import stored_tensors_undone
from virtualflow.core.errors import FatalError


@dataclass(frozen=True)
class Probe:
    """A function, and the virtual node on whose rows it is traced."""

    function: Callable[[Any], Any]
    batch: Batch
    node: int
    context: Callable[[], AbstractContextManager[Any]]
    """Surrounds each run, and gives it the same random numbers."""
    modules: Mapping[str, torch.nn.Module]

    def trace(self, times: int) -> Trace:
        """Returns the trace of a run on the node's rows, so many times over."""
        try:
            return self._trace(times, saves=False)
        except (FatalError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception:
            pass  # It may take gradients of its own. The handler's frames would keep the run's tensors alive.
        return self._trace(times, saves=True)

    def _trace(self, times: int, saves: bool) -> Trace:
        recorder = Recorder()
        trace = recorder.trace
        restored = tracing.attributes_restored(lambda: trace.flags.add("sets attributes"))
        undone = stored_tensors_undone(self.function, self.modules)
        with self.context(), restored, undone, warnings.catch_warnings(action="ignore"):
            try:
                self._run(recorder, times, saves)
            finally:
                recorder.undo()
                torch.clear_autocast_cache()
            if recorder.living_storages() - trace.outside:
                gc.collect()
            trace.kept = recorder.living_storages() - trace.outside
            for module in self.modules.values():
                for buffer in module.buffers(recurse=False):
                    if (storage := recorder.storage_number(buffer)) is not None:
                        trace.buffers[storage] = buffer.numel() <= SMALL
        return trace

    def _run(self, recorder: Recorder, times: int, saves: bool) -> None:
        part = self.batch.part(self.node, times)
        part = mapped(partial(with_watched_texts, lambda: recorder.trace.flags.add("reads texts")), part)
        tensors = [tensor for tensor, axis in self.batch.row_axes(part) if axis is not None]
        recorder.note_inputs(tensors)
        if _has_numbers(part, self.batch.rows_of(self.node) * times):
            recorder.trace.flags.add("has numbers")
        torch.clear_autocast_cache()  # Otherwise only the first run would cast the weights.
        with ExitStack() as stack:
            stack.enter_context(tracing.uncompiled())
            stack.enter_context(len_through_size())
            if not saves:  # Twice a node's activations might not fit.
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, _not_saved))
            with recorder.recording():
                loss = self.function(part)
                if torch.is_tensor(loss):
                    _run_custom_backwards(recorder, loss)
        recorder.trace.loss = recorder.describe(loss)
        if torch.is_tensor(loss) and tracing.has_module_hooks(loss):
            recorder.trace.flags.add("module hooks")
        if torch.is_tensor(loss) and tracing.has_token_count(loss):
            recorder.trace.flags.add("counts in graph")


def _run_custom_backwards(recorder: Recorder, loss: torch.Tensor) -> None:
    """Traces the backward passes that PyTorch does not derive, since they could mix rows where the forward did not."""
    with torch.no_grad():
        for name, backward, zeros in tracing.custom_backwards(loss):
            recorder.trace.flags.add("custom backward")
            recorder.note(f"{name}.backward", "backward", given=zeros, made=tracing.tree_leaves(backward(*zeros)))


def _not_saved(packed: None) -> torch.Tensor:
    raise RuntimeError("This run has saved no tensors for a backward pass.")


def _has_numbers(value: Any, rows: int) -> bool:
    """Returns whether a part has numbers for each row in a list or an array, which Python can use unseen."""
    if isinstance(value, np.ndarray):
        return rows in value.shape and value.dtype.kind in "biufc"
    if isinstance(value, Mapping):
        return any(_has_numbers(each, rows) for each in value.values())
    if not isinstance(value, list | tuple):
        return False
    if len(value) == rows and all(
        isinstance(each, int | float | np.number | np.ndarray | torch.Tensor) for each in tracing.tree_leaves(value)
    ):
        return True
    return any(_has_numbers(each, rows) for each in value)
