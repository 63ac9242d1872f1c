"""The public functions `vf.evaluate` and `vf.predict`."""

from typing import Any

import keras

from virtualflow.backends.tensorflow.data.sources import Data
from virtualflow.backends.tensorflow.internals.keras_models import evaluation_result
from virtualflow.backends.tensorflow.keras.callbacks.callback_list import Callbacks
from virtualflow.backends.tensorflow.keras.state.randomness import with_own_randomness
from virtualflow.backends.tensorflow.keras.tasks.base_task import KerasTask
from virtualflow.backends.tensorflow.keras.tasks.finished_task import FinishedTask, build_if_done_with
from virtualflow.backends.tensorflow.keras.tasks.inference_task import InferenceTask
from virtualflow.backends.tensorflow.keras.tracing.compilation import (
    cached_trace,
    compiled_step,
)
from virtualflow.backends.tensorflow.keras.tracing.prediction import Forward, Predictions
from virtualflow.core import runtime
from virtualflow.core.arguments import agreed, positive
from virtualflow.core.data.source import Source
from virtualflow.core.errors import FatalError
from virtualflow.core.internals.attributes import attach, attached
from virtualflow.core.streams import Stream


def _open(
    model: keras.Model, data: Data, batch_size: int | None, steps: int | None, virtual_nodes: int | None
) -> tuple[Source, Stream, int]:
    """Opens the data, and returns it with the call's random stream and its number of virtual nodes."""
    job = runtime.current()
    virtual_nodes = agreed("virtual_nodes", virtual_nodes, "virtualNodes", job.virtual_nodes)
    virtual_nodes = virtual_nodes or int(attached(model, "virtual_nodes", 1))
    stream = Stream((job.seed, job.calls))
    size = positive("batch_size", batch_size)
    source = data.for_model(model).open(size, positive("steps", steps), False, stream.at("data"), virtual_nodes)
    return source, stream, virtual_nodes


@with_own_randomness
def evaluate(
    model: keras.Model,
    x: Any = None,
    y: Any = None,
    batch_size: int | None = None,
    verbose: int | str = "auto",
    sample_weight: Any = None,
    steps: int | None = None,
    callbacks: Any = None,
    return_dict: bool = False,
    *,
    virtual_nodes: int | None = None,
    whole_batch_loss: bool | None = None,
) -> Any:
    """Like `model.evaluate`, shared among the job's workers. Each gets the result.

    `virtual_nodes` defaults to the job's, and outside a job to that of the model's last `vf.fit`. `whole_batch_loss`
    is as in `vf.fit`, and defaults to what the model was last given.
    """
    if whole_batch_loss is not None:
        attach(model, "loss_per_node", not whole_batch_loss)
    source, stream, virtual_nodes = _open(model, Data(x, y, sample_weight), batch_size, steps, virtual_nodes)
    if not model.compiled:
        raise FatalError("The model is not compiled. Call model.compile() before vf.evaluate().")
    all_callbacks = Callbacks(callbacks, model, verbose, history=False, epochs=1, steps=steps or source.batches)
    if probe := runtime.current().probe:
        steps = probe.limit(steps, source.batches)
    task: KerasTask
    if build_if_done_with(model, source, training=False):
        task = FinishedTask(
            model, runtime.current().cursor_over({"test": source}), all_callbacks, stream, virtual_nodes, trace=None
        )
    else:
        step = compiled_step(model, "test", source, virtual_nodes)
        task = InferenceTask("test", model, source, step, all_callbacks, stream, virtual_nodes, steps)
    logs = dict(task.run()["output"])
    return logs if return_dict else evaluation_result(model, logs)


@with_own_randomness
def predict(
    model: keras.Model,
    x: Any,
    batch_size: int | None = None,
    verbose: int | str = "auto",
    steps: int | None = None,
    callbacks: Any = None,
    *,
    virtual_nodes: int | None = None,
) -> Any:
    """Like `model.predict`, shared among the job's workers. Each gets all predictions, in the order of the input."""
    source, stream, virtual_nodes = _open(model, Data(x), batch_size, steps, virtual_nodes)
    settings = source.layout, virtual_nodes > 1
    forward = cached_trace(model, "predict", settings, lambda: Forward(model, source, virtual_nodes))
    step = Predictions(forward, virtual_nodes)
    all_callbacks = Callbacks(callbacks, model, verbose, history=False, epochs=1, steps=steps or source.batches)
    return step.joined(
        InferenceTask("predict", model, source, step, all_callbacks, stream, virtual_nodes, steps).run()["output"]
    )
