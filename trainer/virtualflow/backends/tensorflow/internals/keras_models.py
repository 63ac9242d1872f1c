"""The private attributes and methods of Keras's models and layers."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial, wraps
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import masking
from keras.src.backend.common.stateless_scope import get_stateless_scope
from keras.src.backend.tensorflow.trainer import potentially_ragged_concat

from virtualflow.backends.tensorflow.internals.patching import method_wrapped, replaced

STOP_FLAGS = {"train": "stop_training", "test": "stop_evaluating", "predict": "stop_predicting"}
_MAYBE_BUILD, _GET_WEIGHTS = keras.Layer._maybe_build, keras.Layer.get_weights


def all_layers(model: keras.Layer, include_self: bool = True) -> list[keras.Layer]:
    """Returns every nested layer once. Stored state assumes that the order is the same in every release of Keras."""
    return list(model._flatten_layers(include_self=include_self))


def last_call(layer: keras.Layer) -> tuple[Sequence[Any], Sequence[Any]] | None:
    """Returns the symbolic inputs and outputs of a layer's last use in a Functional model.

    `layer.output` would give those of its first use.
    """
    return next(((node.input_tensors, node.output_tensors) for node in layer._inbound_nodes[-1:]), None)


def made_under_strategy(model: keras.Model) -> bool:
    """Returns whether the model was made in a `tf.distribute` scope.

    `model.distribute_strategy` cannot tell, because it falls back to the current scope's strategy.
    """
    return model._distribute_strategy is not None


def forward(model: keras.Model, x: Any, training: bool) -> Any:
    """Calls a model as Keras's steps do, which pass `training` only to a `call` that takes it."""
    return model(x, training=training) if model._call_has_training_arg else model(x)


def report_weight_reads(report: Callable[[], None]) -> None:
    """From now on calls `report` for each `get_weights`, and whenever a layer that can be trained runs on values.

    Assumes that each call of a layer passes through `_maybe_build`, and that shapes are inferred in a stateless scope.
    """

    def maybe_build(layer: keras.Layer, call_spec: Any) -> None:
        _MAYBE_BUILD(layer, call_spec)
        if layer._trainable_variables and get_stateless_scope() is None:
            inputs = keras.tree.flatten(call_spec.first_arg)
            if not any(isinstance(each, keras.KerasTensor) for each in inputs):
                report()

    @wraps(_GET_WEIGHTS)
    def get_weights(layer: keras.Layer) -> Any:
        report()
        return _GET_WEIGHTS(layer)

    keras.Layer._maybe_build, keras.Layer.get_weights = maybe_build, get_weights


def evaluation_result(model: keras.Model, logs: Mapping[str, Any]) -> Any:
    """Returns what `model.evaluate` would for these logs: the loss alone, or a list in the order of the metrics."""
    return model._flatten_metrics_in_order(logs)


def concat_predictions(batches: list[Any]) -> Any:
    """Joins batches as `model.predict` does: they may be sparse or ragged, and unequal shapes give a ragged tensor."""
    return potentially_ragged_concat(batches)


def stop_flag(model: keras.Model, role: str) -> bool:
    """Returns whether a callback has asked to stop. `role` is train, test or predict."""
    return bool(getattr(model, STOP_FLAGS[role], False))


def set_stop_flag(model: keras.Model, role: str, value: bool) -> None:
    """Sets the flag without Keras's slow `__setattr__`. Assumes that it is a plain attribute."""
    vars(model)[STOP_FLAGS[role]] = value


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    """Returns what `compile` was last given. Assumes that Keras keeps it all, except for `auto_scale_loss`."""
    scales = isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
    return {**model._compile_config.config, "auto_scale_loss": scales}


def set_setting(owner: object, name: str, value: object) -> None:
    """Sets an attribute of one layer, loss, optimizer or variable. Assumes that only `trainable` has a copy."""
    if name == "_trainable" and isinstance(owner, keras.Variable):
        owner.trainable = value
    else:
        vars(owner)[name] = value


def forget_traced_steps(model: keras.Model) -> None:
    """Makes the next `model.fit`, `evaluate` or `predict` trace anew. Assumes that these attributes hold all traces."""
    vars(model).update(train_function=None, test_function=None, predict_function=None)


def call_wrapped(layer: keras.Layer, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Runs `wrapper(call, *arguments, **options)` in place of `call`. Assumes that each use looks `layer.call` up."""
    return replaced(layer, "call", partial(wrapper, layer.call))


def layer_calls_wrapped(wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """For all threads, runs `wrapper(layer, call, *arguments, **options)` for each use of a layer, once it is built.

    Assumes that a layer's `__call__` passes the tensors and their masks on to that of `keras.Operation`.
    """
    return method_wrapped(keras.Operation, "__call__", lambda call, /, *a, **k: wrapper(call.__self__, call, *a, **k))


def preprocesses(layer: keras.Layer) -> bool:
    """Returns whether it is one of Keras's preprocessing or augmentation layers. Assumes that they share a package."""
    return type(layer).__module__.startswith("keras.") and ".preprocessing." in type(layer).__module__


def holding(owner: object, name: str, value: object) -> AbstractContextManager[None]:
    """Gives a layer, loss, optimizer or variable an attribute's earlier value for a while, with no other effect."""
    return replaced(owner, name, value)


def mask_of(tensor: tf.Tensor) -> tf.Tensor | None:
    """Returns the mask that a layer or a loss has put on its result."""
    return masking.get_keras_mask(tensor)


def set_mask(tensor: tf.Tensor, mask: tf.Tensor | None) -> None:
    masking.set_keras_mask(tensor, mask)


def copy_mask(source: tf.Tensor, target: tf.Tensor) -> None:
    """Copies the mask, which belongs to one Python object and so is lost by any TensorFlow operation."""
    set_mask(target, mask_of(source))
