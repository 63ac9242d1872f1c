"""The public function `vf.fit`, which checks its arguments, opens the data and runs a `FitTask`."""

import math
from collections.abc import Container, Mapping, Sequence
from functools import partial
from typing import Any

import keras

from virtualflow.backends.tensorflow.data.sources import Data
from virtualflow.backends.tensorflow.keras.callbacks.callback_list import Callbacks
from virtualflow.backends.tensorflow.keras.state.fingerprint import describe_values
from virtualflow.backends.tensorflow.keras.state.randomness import with_own_randomness
from virtualflow.backends.tensorflow.keras.tasks.finished_task import FinishedTask, build_if_done_with
from virtualflow.backends.tensorflow.keras.tasks.fit_task import FitTask, plain
from virtualflow.backends.tensorflow.keras.tasks.schedule import Schedule
from virtualflow.backends.tensorflow.keras.tracing.stage_placement import place_stages
from virtualflow.core import runtime
from virtualflow.core.arguments import agreed, positive
from virtualflow.core.errors import FatalError
from virtualflow.core.internals.attributes import attach
from virtualflow.core.streams import Stream


@with_own_randomness
def fit(
    model: keras.Model,
    x: Any = None,
    y: Any = None,
    batch_size: int | None = None,
    epochs: int = 1,
    verbose: int | str = "auto",
    callbacks: Any = None,
    validation_split: float = 0.0,
    validation_data: Any = None,
    shuffle: bool | str = True,
    class_weight: Mapping[int, float] | None = None,
    sample_weight: Any = None,
    initial_epoch: int = 0,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    validation_batch_size: int | None = None,
    validation_freq: int | Container[int] = 1,
    *,
    virtual_nodes: int | None = None,
    seed: int | None = None,
    stages: Sequence[str] | int | None = None,
    whole_batch_loss: bool | None = None,
) -> keras.callbacks.History:
    """Trains like `model.fit`, with each batch cut into `virtual_nodes` that the job's workers share.

    `batch_size` is the global batch. It and `virtual_nodes` default to the job's, and outside a job to 32 and 1. `seed`
    orders the examples and drives dropout; it defaults to that of `vf.init`. `stages` cuts the model over the
    worker's devices: after the layers that it names, or into so many balanced parts. A loss that couples examples, such
    as a contrastive one, sees the whole batch, unless `whole_batch_loss=False` asks for one loss for each virtual node.
    Every worker gets the whole `History`.
    """
    job = runtime.current()
    if not model.compiled:
        raise FatalError("The model is not compiled. Call model.compile() before vf.fit().")
    virtual_nodes = agreed("virtual_nodes", virtual_nodes, "virtualNodes", job.virtual_nodes) or 1
    batch_size = agreed("batch_size", batch_size, "globalBatchSize", job.global_batch_size)
    schedule = Schedule(
        range(initial_epoch, epochs),
        positive("steps_per_epoch", steps_per_epoch),
        positive("validation_steps", validation_steps),
        validation_freq
        if isinstance(validation_freq, Container)
        else positive("validation_freq", validation_freq) or 1,
    )
    stream = Stream((job.seed if seed is None else seed, job.calls))

    training, validation = Data(x, y, sample_weight).for_model(model), None
    if validation_data is not None:
        validation = Data(*keras.utils.unpack_x_y_sample_weight(validation_data)).for_model(model)
    elif validation_split:
        training, validation = training.split(validation_split)
    sources = {"train": training.open(batch_size, steps_per_epoch, shuffle, stream.at("train data"), virtual_nodes)}
    if sources["train"].state and sources["train"].batches != 1:
        agreed("batches of size", sources["train"].batch_size, "globalBatchSize", job.global_batch_size)
    if state := sources["train"].state:
        share = steps_per_epoch / batches if steps_per_epoch and (batches := sources["train"].batches) else 1
        state.expect_passes(math.ceil(len(schedule.epochs) * share))
    if validation:
        size = positive("validation_batch_size", validation_batch_size) or batch_size
        sources["test"] = validation.open(size, validation_steps, False, stream.at("test data"), virtual_nodes)

    if job.probe and not job.busy:
        schedule = Schedule(
            schedule.epochs[: job.probe.epochs],
            job.probe.limit(steps_per_epoch, sources["train"].batches),
            job.probe.limit(validation_steps, sources["test"].batches) if validation else None,
            schedule.validation_freq,
        )
        job.probe.count_fit()

    loss_per_node = whole_batch_loss is not None and not whole_batch_loss
    attach(model, "loss_per_node", loss_per_node)
    place_stages(model, stages, sources["train"])
    steps = steps_per_epoch or sources["train"].batches
    all_callbacks = Callbacks(callbacks, model, verbose, history=True, epochs=epochs, steps=steps)
    common = model, runtime.current().cursor_over(sources), all_callbacks, stream, virtual_nodes
    trace = partial(FitTask, *common, schedule, class_weight)
    task = FinishedTask(*common, trace) if build_if_done_with(model, sources["train"], training=True) else trace()
    classes = sorted((int(label), float(weight)) for label, weight in (class_weight or {}).items())
    task.fingerprint |= schedule.fingerprint | {
        "shuffle": str(shuffle if isinstance(shuffle, str) else bool(shuffle)),
        "class_weight": describe_values(classes),
        "a loss for each virtual node": str(loss_per_node),
    }
    result = task.run()
    attach(model, "virtual_nodes", virtual_nodes)
    history = all_callbacks.history
    history.epoch, history.history = list(result["epoch"]), plain(result["history"])
    return history
