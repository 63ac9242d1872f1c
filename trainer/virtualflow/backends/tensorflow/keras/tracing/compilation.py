"""Compiling a model's steps. They are kept with the model, so that a loop of calls traces only once."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import keras
import tensorflow as tf

from virtualflow.backends.tensorflow import determinism
from virtualflow.backends.tensorflow.internals.keras_metrics import loss_tracker
from virtualflow.backends.tensorflow.internals.keras_models import all_layers, made_under_strategy
from virtualflow.backends.tensorflow.keras.tracing.custom_steps import overridden_step
from virtualflow.backends.tensorflow.keras.tracing.known_layers import normalizes_within_nodes
from virtualflow.backends.tensorflow.keras.tracing.objective import Objective, overrides
from virtualflow.backends.tensorflow.keras.tracing.out_of_memory import node_sample, out_of_memory
from virtualflow.backends.tensorflow.keras.tracing.stage_placement import stages_of
from virtualflow.backends.tensorflow.keras.tracing.traced_settings import TracedSettings
from virtualflow.backends.tensorflow.step.compiled import CompiledStep
from virtualflow.backends.tensorflow.step.functions.xla import PLAIN, Compiler
from virtualflow.backends.tensorflow.step.sharding.partitioner import Indivisible
from virtualflow.backends.tensorflow.step.tracer import StepFunction, StepTracer
from virtualflow.core import runtime
from virtualflow.core.data.source import Source
from virtualflow.core.errors import FatalError
from virtualflow.core.internals.attributes import attached, attached_or_set, detach

T = TypeVar("T")

_MAKERS = {"fit": "make_train_function", "evaluate": "make_test_function", "predict": "make_predict_function"}


class _Traces:
    """A model's cached traces. This is not a dict, because Keras would search one for things to save."""

    def __init__(self) -> None:
        self.by_kind: dict[str, tuple[Any, Any]] = {}


def cached_trace(model: keras.Model, kind: str, settings: Any, make: Callable[[], T]) -> T:
    """Returns what `make` returns. It is called again only if the settings or the model's own have changed."""
    traces = attached_or_set(model, "traces", _Traces())

    def key() -> Any:
        trainable = [each.trainable for each in (*all_layers(model), *model.weights)]
        return settings, loss_tracker(model), trainable, stages_of(model).sizes, compiler_for(model)

    if kind not in traces.by_kind or traces.by_kind[kind][0] != key():
        made = make()
        traces.by_kind[kind] = key(), made
    result: T = traces.by_kind[kind][1]
    return result


def forget_traces(model: keras.Model) -> None:
    detach(model, "traces")


def refuse_unsplittable(model: keras.Model, call: str) -> None:
    """Raises `FatalError` if the model cannot be run on virtual nodes at all."""
    if not isinstance(model, keras.Model):
        raise FatalError(f"The first argument is a {type(model).__name__}. Pass the Keras model, then the data.")
    if made_under_strategy(model):
        raise FatalError("The model was made in a tf.distribute scope. Remove the strategy: VirtualFlow replaces it.")
    # KerasHub's tasks override these methods only to run their preprocessor.
    overridden = [name for name in (call, _MAKERS[call]) if overrides(model, name)]
    if overridden and not hasattr(model, "preprocess_samples"):
        raise FatalError(
            f"The model overrides {overridden[0]}(), which vf.{call} does not call. Move that code to the script."
        )
    if model.run_eagerly:
        raise FatalError("run_eagerly=True is not supported: steps are compiled. Debug with model.fit, then remove it.")
    for layer in all_layers(model):
        if getattr(layer, "stateful", False):
            raise FatalError(
                f"{layer.name} has stateful=True, which ties its state to the rows of a whole batch. "
                "Use longer sequences, or pass the state as initial_state."
            )


def compiler_for(model: keras.Model) -> Compiler:
    """Returns the settings with which the model's steps are compiled in this job."""
    if stages_of(model):
        # XLA keeps to one device, and a function that is wrapped for its shapes passes its results through the first.
        return PLAIN
    job = runtime.current()
    # Under determinism Keras turns `jit_compile` off, whatever the script asked for.
    default = job.executor.has_gpus if job.exact else bool(model.jit_compile)
    xla = default if determinism.xla_choice is None else determinism.xla_choice
    return Compiler(xla and all(layer.supports_jit for layer in all_layers(model)), job.executor.has_gpus, job.exact)


def warn_of_undivided(kind: str, cause: Indivisible) -> None:
    runtime.current().warn(
        "UndividedBatch",
        f"The {kind} step cannot be divided among virtual nodes, because of the operation {cause}. One node takes "
        "the whole batch, so the result is that of Keras, but more workers add no speed and more nodes save no memory.",
    )


def compiled_step(
    model: keras.Model, kind: str, source: Source, virtual_nodes: int, class_weight: Mapping[int, float] | None = None
) -> CompiledStep:
    """Returns the model's step for this data. `kind` is "train" or "test"."""
    loss_per_node = bool(attached(model, "loss_per_node"))
    norms_per_node = loss_per_node or normalizes_within_nodes(source.batch_size, virtual_nodes)

    def make() -> CompiledStep:
        layout, sample = source.layout, node_sample(source, virtual_nodes)
        objective = Objective(model, kind == "train", class_weight, loss_per_node, norms_per_node)
        is_custom = overrides(model, f"{kind}_step")
        function: StepFunction = partial(overridden_step, objective) if is_custom else objective

        def compile(compiler: Compiler, divided: bool) -> CompiledStep:
            stages = stages_of(model)
            tracer = StepTracer(model, function, layout, sample, compiler, stages, divided and virtual_nodes > 1)
            return CompiledStep(model, tracer.trace(), virtual_nodes, compiler, stages)

        if not is_custom and objective.training and model.optimizer is None:
            raise FatalError("The model has no optimizer. Pass one to model.compile().")
        try:
            step = compile(compiler_for(model), divided=True)
        except Indivisible as cause:
            warn_of_undivided(kind, cause)
            step = compile(compiler_for(model), divided=False)
        if objective.training and virtual_nodes > 1 and any(w.overwrite_with_gradient for w in model.trainable_weights):
            raise FatalError("float8 keeps its scales in gradients, which virtual nodes would add up. Use int8.")
        step.check_settings = TracedSettings(model, partial(compile, PLAIN, step.divided), objective.training).check
        return step

    settings = (
        source.layout,
        virtual_nodes,
        dict(class_weight or {}),
        getattr(model, "optimizer", None),
        loss_per_node,
        norms_per_node,
    )
    try:
        return cached_trace(model, kind, settings, make)
    except tf.errors.ResourceExhaustedError as error:
        raise out_of_memory(error, source, virtual_nodes) from error
