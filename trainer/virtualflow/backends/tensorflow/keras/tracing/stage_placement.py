"""Moving a model's variables to the devices of their stages."""

import gc
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from virtualflow.backends.tensorflow import devices
from virtualflow.backends.tensorflow.internals.keras_models import all_layers, forget_traced_steps
from virtualflow.backends.tensorflow.internals.keras_optimizers import slot_owners
from virtualflow.backends.tensorflow.internals.keras_variables import replace_storage
from virtualflow.backends.tensorflow.keras.tracing.partitioning import has_graph, partition
from virtualflow.backends.tensorflow.keras.variables import optimizers_of
from virtualflow.backends.tensorflow.step.stages import UNCUT, Stages
from virtualflow.core.data.source import Source
from virtualflow.core.errors import FatalError
from virtualflow.core.internals.attributes import attach, attached, detach


def stages_of(model: keras.Model) -> Stages:
    """Returns the stages into which the model's last `vf.fit` has cut it."""
    stages: Stages = attached(model, "stages", UNCUT)
    return stages


def place_stages(model: keras.Model, cuts: Any, source: Source) -> None:
    """Cuts the model as `vf.fit(stages=cuts)` asks. With None, a model that was cut returns to the first device."""
    if cuts is None and not stages_of(model):
        return
    names, stages = devices.names(), UNCUT
    if cuts is not None:
        if not has_graph(model):
            raise FatalError(
                f"stages needs a Sequential or Functional model, and {type(model).__name__} is neither, so its layers "
                "have no known order. Build it as keras.Model(inputs, outputs)."
            )
        _build(model, source)
        if len(layers := partition(model, cuts)) > 1:
            stages = Stages(layers, names)
    attach(model, "stages", stages)
    homes = stages.devices or names
    if sum(_move(variable, homes[stage]) for variable, stage in _variables(model, stages)):
        _forget_traces()


def _build(model: keras.Model, source: Source) -> None:
    if not all(layer.built for layer in all_layers(model)):
        with tf.device("/device:CPU:0"):  # The whole model may fit no other device.
            leaves = [leaf if tf.is_tensor(leaf) else tf.constant(leaf) for leaf in source.sample(1)]
            model(keras.utils.unpack_x_y_sample_weight(source.layout.nest(leaves))[0])


def _variables(model: keras.Model, stages: Stages) -> Iterator[tuple[keras.Variable, int]]:
    """Yields each variable with its stage. An optimizer that is built later puts its state beside each weight."""
    yield from ((weight, stages.home(weight)) for weight in model.weights)
    for optimizer in optimizers_of(model):
        for slot, weight in slot_owners(optimizer):
            yield slot, 0 if weight is None else stages.home(weight)


def _move(variable: keras.Variable, device: str) -> bool:
    old = variable.value
    if old.device.endswith(device) or not old.dtype.is_floating:
        return False
    with tf.device(old.device):
        value = old.read_value()
    with tf.device(device):
        replace_storage(variable, value)
    # Emptying the old variable frees its memory, and makes a function that was traced with it fail loudly.
    tf.raw_ops.AssignVariableOp(resource=old.handle, value=tf.zeros([0], old.dtype))
    return True


def _forget_traces() -> None:
    """Drops the traces of every model, because any of them may share a layer that has moved."""
    for thing in gc.get_objects():
        if issubclass(type(thing), keras.Model):
            forget_traced_steps(thing)
            detach(thing, "traces")
