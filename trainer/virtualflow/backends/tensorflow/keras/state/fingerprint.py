"""Descriptions of a model and an optimizer that are the same in every process that runs the same script."""

import hashlib
import math
from collections.abc import Iterable
from typing import Any

import keras

from virtualflow.backends.tensorflow.internals.keras_losses import output_losses
from virtualflow.backends.tensorflow.internals.keras_models import all_layers
from virtualflow.backends.tensorflow.internals.keras_optimizers import learning_rate_source
from virtualflow.core.internals.attributes import attach, attached

_SETTINGS = ("units", "filters", "kernel_size", "strides", "padding", "rate", "momentum", "epsilon", "activation")


def _plain(value: Any) -> str:
    if isinstance(value, dict):
        return "(" + ", ".join(f"{key}={_plain(item)}" for key, item in value.items() if _shown(key, item)) + ")"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_plain, value)) + "]"
    if value is None or isinstance(value, bool | int | str):
        return str(value)
    if isinstance(value, float):
        return f"{value:.7g}"
    return str(getattr(value, "__name__", type(value).__name__))


def _shown(key: str, value: Any) -> bool:
    return key not in ("name", "module", "registered_name", "code") and value is not None and value is not False


def describe_values(values: Any) -> str:
    """Returns plain values as text, or a hash of that text if it is long."""
    text = _plain(values)
    return text if len(text) <= 60 else hashlib.sha256(text.encode()).hexdigest()


def describe_model(model: keras.Model) -> str:
    layers = [
        [type(layer).__name__, layer.compute_dtype, *(getattr(layer, name, None) for name in _SETTINGS)]
        for layer in all_layers(model)
    ]
    weights = [[tuple(weight.shape), weight.dtype, weight.trainable] for weight in model.weights]
    structure = hashlib.sha256(_plain([layers, weights]).encode()).hexdigest()[:12]
    count = sum(math.prod(weight.shape) for weight in model.weights)
    return f"{type(model).__name__} of {len(layers) - 1} layers and {count} weights, structure {structure}"


def describe_loss(model: keras.Model) -> str:
    outputs = output_losses(model)
    return _plain([[getattr(out.loss, "fn", out.loss), out.loss.reduction, out.loss_weights] for out in outputs])


def describe_optimizers(optimizers: Iterable[keras.Optimizer]) -> str:
    return "; ".join(map(_describe_optimizer, optimizers)) or "none"


def _describe_optimizer(optimizer: keras.Optimizer) -> str:
    # Callbacks change the learning rate, and a newcomer has not run them. So an optimizer keeps its first description.
    if attached(optimizer, "description") is None:
        try:
            settings = _plain(optimizer.get_config())
        except (NotImplementedError, TypeError):  # A schedule need not be serializable.
            settings = f"(learning_rate={_plain(learning_rate_source(optimizer))})"
        attach(optimizer, "description", type(optimizer).__name__ + settings)
    return str(attached(optimizer, "description"))
