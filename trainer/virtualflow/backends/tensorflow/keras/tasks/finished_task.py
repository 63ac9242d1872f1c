"""Skipping a finished call without tracing its step, if the script will not use its model again."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from virtualflow.backends.tensorflow.internals import keras_losses, keras_models
from virtualflow.backends.tensorflow.keras.callbacks.callback_list import Callbacks
from virtualflow.backends.tensorflow.keras.callbacks.saved_files import files
from virtualflow.backends.tensorflow.keras.state.model_changes import ModelChanges
from virtualflow.backends.tensorflow.keras.tasks.base_task import KerasTask
from virtualflow.backends.tensorflow.keras.tracing.compilation import forget_traces
from virtualflow.backends.tensorflow.keras.tracing.objective import overrides
from virtualflow.backends.tensorflow.keras.variables import Variables
from virtualflow.core import runtime
from virtualflow.core.codec import Tree
from virtualflow.core.data.cursor import DataCursor
from virtualflow.core.data.source import Source
from virtualflow.core.streams import Stream
from virtualflow_api.messages import Progress


def build_if_done_with(model: keras.Model, source: Source, training: bool) -> bool:
    """Returns whether the call needs no trace. If so, it makes the variables that tracing would have made."""
    job = runtime.current()
    is_custom = any(overrides(model, name) for name in ("train_step", "test_step", "compute_loss", "compute_metrics"))
    if job.busy or not job.worker or is_custom or not job.worker.is_done_with(model):
        return False
    leaves = [leaf if tf.is_tensor(leaf) else tf.constant(leaf) for leaf in source.sample(1)]
    x, y, weights = keras.utils.unpack_x_y_sample_weight(source.layout.nest(leaves))
    y_pred = keras_models.forward(model, x, training=False)
    keras_losses.compute_loss(model, x, y, y_pred, weights, training=False)
    model.compute_metrics(x, y, y_pred, weights)
    model.reset_metrics()
    if not all(layer.built for layer in keras_models.all_layers(model)):
        return False
    if training and not model.optimizer.built:
        model.optimizer.build(model.trainable_weights)
    return True


class _FoundByTracing:
    """The part for variables that a step uses outside its model. It traces only in the rare case that there are any."""

    def __init__(self, trace: Callable[[], KerasTask]) -> None:
        self._trace = trace

    def save(self) -> Tree:
        raise AssertionError("a finished call is never saved")

    def load(self, saved: Tree) -> None:
        if saved["values"]:
            self._trace().parts["other_variables"].load(saved)


class FinishedTask(KerasTask):
    """A call that the job has finished. It cannot run, and can only be given the call's final state."""

    done = True
    progress = Progress()

    def __init__(
        self,
        model: keras.Model,
        cursor: DataCursor,
        callbacks: Callbacks,
        stream: Stream,
        virtual_nodes: int,
        trace: Any,
    ) -> None:
        """For a `fit`, `trace` makes its real task. For an `evaluate` it is None."""
        super().__init__("fit" if trace else "evaluate", model, cursor, callbacks, stream, virtual_nodes)
        if trace:
            self.trained_model = model
            self._trace = trace
            self.parts = {"model_changes": ModelChanges(model, callbacks.stateful, self._retrace), **self.parts}
            self.parts["optimizer"] = Variables("optimizer", model.optimizer.variables)
            self.parts["other_variables"] = _FoundByTracing(trace)
            self.parts["files"] = files()

    def _retrace(self) -> None:
        """Traces after all, since a callback had compiled again and the new optimizer and metrics have no variables."""
        forget_traces(self.model)
        parts = self._trace().parts
        self.set_variables(metrics=parts["metrics"].variables, optimizer=parts["optimizer"].variables)

    def prepare(self, ahead: Callable[[], Tree]) -> None:
        raise AssertionError("the job has not finished this call after all")
