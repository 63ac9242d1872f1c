"""`vf.evaluate` and `vf.predict`: one pass over the data, as a task of the elastic loop."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from virtualflow.backends.tensorflow import runtime
from virtualflow.backends.tensorflow.data.cursor import DataCursor
from virtualflow.backends.tensorflow.data.sources import Data
from virtualflow.backends.tensorflow.internals.attachments import attach, attached
from virtualflow.backends.tensorflow.internals.keras_models import concat_predictions, evaluation_result
from virtualflow.backends.tensorflow.keras.callbacks.callback_list import Callbacks
from virtualflow.backends.tensorflow.keras.tasks.base_task import (
    KerasTask,
    agreed,
    positive,
    reportable,
    with_own_randomness,
)
from virtualflow.backends.tensorflow.keras.tasks.finished_task import FinishedTask, build_if_done_with
from virtualflow.backends.tensorflow.keras.tasks.step_loop import Step, StepLoop
from virtualflow.backends.tensorflow.keras.tracing.compilation import (
    cached_trace,
    compiled_step,
    compiler_for,
    warn_of_undivided,
)
from virtualflow.backends.tensorflow.keras.tracing.known_layers import known_layers, normalizes_within_nodes
from virtualflow.backends.tensorflow.keras.tracing.out_of_memory import node_sample
from virtualflow.backends.tensorflow.keras.tracing.stage_placement import stages_of
from virtualflow.backends.tensorflow.step.batch import Batch, Source, is_composite
from virtualflow.backends.tensorflow.step.compiled import Logs, Proceed, node_inputs
from virtualflow.backends.tensorflow.step.executor import Executor
from virtualflow.backends.tensorflow.step.functions.graphs import refuse_hidden_state
from virtualflow.backends.tensorflow.step.functions.node_function import NodeFunction
from virtualflow.backends.tensorflow.step.node.node_scope import PLACE, NodeScope
from virtualflow.backends.tensorflow.step.sharding.partitioner import Indivisible
from virtualflow.backends.tensorflow.step.streams import Stream
from virtualflow.core.codec import Tree
from virtualflow.core.errors import FatalError
from virtualflow.core.task import Group
from virtualflow_api.messages import Progress


def _joined(outputs: Sequence[Any]) -> Any:
    def join(*leaves: Any) -> Any:
        if not is_composite(leaves[0]) and len({leaf.shape[1:] for leaf in leaves}) == 1:
            return np.concatenate(leaves)
        return concat_predictions([leaf if is_composite(leaf) else tf.constant(leaf) for leaf in leaves])

    return tf.nest.map_structure(join, *outputs)


class Forward:
    """A model's `predict_step`, compiled for one virtual node."""

    def __init__(self, model: keras.Model, source: Source, virtual_nodes: int) -> None:
        layout, sample = source.layout, node_sample(source, virtual_nodes)
        norms_per_node = normalizes_within_nodes(source.batch_size, virtual_nodes)

        def virtual_node(place: tf.Tensor, *leaves: Any) -> Any:
            node = NodeScope(place, leaves, self.divided, model.variables)
            with stages_of(model).tracing(), node, known_layers(node, norms_per_node):
                outputs = model.predict_step(layout.nest(leaves))
            for variable, _ in node.changes.values():
                raise FatalError(f"{variable.path} is changed by a prediction. Change it only if training is true.")
            node.partitioner.finish_with_rows(tf.nest.flatten(outputs, expand_composites=True))
            return outputs

        self.divided = virtual_nodes > 1
        try:
            self.function = NodeFunction(virtual_node, [PLACE], layout.specs, compiler_for(model))
        except Indivisible as cause:
            warn_of_undivided("predict", cause)
            self.divided = False
            self.function = NodeFunction(virtual_node, [PLACE], layout.specs, compiler_for(model))
        self._outputs = self.function.traced.structured_outputs
        refuse_hidden_state(self.function.traced.graph, "The model")
        self.function.try_compiling(*node_inputs(sample, Stream(()), 1, 0) or [])
        if any(output.shape.rank == 0 for output in tf.nest.flatten(self._outputs)):
            raise FatalError("The model predicts one number for a whole batch. Return a row for each example.")

    def nest(self, arrays: Sequence[Any]) -> Any:
        return tf.nest.pack_sequence_as(self._outputs, list(arrays), expand_composites=True)


class Predictions:
    """The step of `predict`, and the part of its state that holds the outputs so far, node by node."""

    def __init__(self, forward: Forward, virtual_nodes: int) -> None:
        self._forward = forward
        self._virtual_nodes = virtual_nodes
        self.pieces: list[list[Any]] = []
        self.compiled = [forward.function.compiled]
        self.obstacle = forward.function.obstacle
        self.divided, self.rounds = forward.divided, 0

    def save(self) -> Tree:
        return list(self.pieces)

    def load(self, saved: Tree) -> None:
        self.pieces = list(saved)

    def check_settings(self, is_first_update: bool) -> None:
        pass

    def try_out(self, batch: Batch, executor: Executor) -> None:
        executor.warm(lambda: self.rehearse(batch))

    def rehearse(self, batch: Batch) -> None:
        if inputs := node_inputs(batch, Stream(()), 1, 0):
            self._forward.function(*inputs)

    def _predict(self, batch: Batch, stream: Stream, node: int) -> list[Any] | None:
        inputs = node_inputs(batch, stream, self._virtual_nodes, node, self._forward.divided)
        return inputs and [output.numpy() for output in self._forward.function(*inputs)]

    def run(self, group: Group, batch: Batch, stream: Stream, words: Sequence[int], proceed: Proceed) -> Logs | None:
        results = group.gather(lambda node: (list(words), self._predict(batch, stream, node)))
        if not proceed([said for said, _ in results]):
            return None
        pieces = [piece for _, piece in results if piece is not None]
        self.pieces += pieces
        return {"outputs": self.joined(pieces)}

    def joined(self, pieces: Sequence[Sequence[Any]]) -> Any:
        return _joined([self._forward.nest(piece) for piece in pieces])


class InferenceTask(KerasTask):
    """One `vf.evaluate`, whose `role` is test, or one `vf.predict`."""

    def __init__(
        self,
        role: str,
        model: keras.Model,
        source: Source,
        step: Step,
        callbacks: Callbacks,
        stream: Stream,
        virtual_nodes: int,
        limit: int | None,
    ) -> None:
        name = "evaluate" if role == "test" else role
        super().__init__(name, model, DataCursor({role: source}), callbacks, stream, virtual_nodes)
        self._loop = self.add(StepLoop(role, model, step, self.cursor, callbacks, stream, virtual_nodes, limit))
        self._period = "new"
        self.parts["position"] = self
        self.fingerprint["steps"] = str(limit)
        if isinstance(step, Predictions):
            self.parts["predictions"] = step

    def save(self) -> Tree:
        return {"stage": self._period, "error": self.error}

    def load(self, saved: Tree) -> None:
        self._period, self.error = saved["stage"], saved.get("error")

    @property
    def done(self) -> bool:
        return self._period == "done" or bool(self.error)

    @property
    def progress(self) -> Progress:
        metrics = {f"eval_{name}": value for name, value in self._loop.logs.items()}
        return Progress(metrics=reportable(metrics), examples_per_second=self.throughput.at(self._loop.examples))

    def missed_hooks(self) -> list[tuple[Any, ...]]:
        return [] if self._period == "new" else [(f"on_{self._loop.role}_begin", {})]

    def enter(self, group: Group) -> None:
        super().enter(group)
        if self._period == "new":
            self.callbacks.call(f"on_{self._loop.role}_begin", {})
            if self._loop.role == "test":
                self.model.reset_metrics()
            self._period = "running"
            self.note_set_up()

    def advance(self, group: Group) -> None:
        self.enter(group)
        if self._loop.advance(group):
            self._period = "done"

    def finish(self, group: Group) -> Tree:
        if self.error:
            return {"error": self.error, "data": self.cursor.save("end")}
        self.enter(group)
        self.check_state_can_travel()
        step = self._loop.step
        logs = {} if isinstance(step, Predictions) else self._loop.logs
        self.callbacks.call(f"on_{self._loop.role}_end", logs)
        output = step.pieces if isinstance(step, Predictions) else logs
        return {"output": output, "data": self.cursor.save("end")}


def _open(
    model: keras.Model, data: Data, batch_size: int | None, steps: int | None, virtual_nodes: int | None
) -> tuple[Source, Stream, int]:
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
        task = FinishedTask(model, DataCursor({"test": source}), all_callbacks, stream, virtual_nodes, trace=None)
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
