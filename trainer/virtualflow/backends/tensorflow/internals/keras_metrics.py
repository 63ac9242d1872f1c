"""Where a model keeps its metrics."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import keras

from virtualflow.backends.tensorflow.internals.keras_models import all_layers
from virtualflow.backends.tensorflow.internals.patching import replaced


def loss_tracker(model: keras.Model) -> Any:
    """Returns the `Mean` that is logged as `loss`, or None. Assumes that each `compile` makes a new one."""
    return model._loss_tracker


def all_metrics(model: keras.Model) -> list[keras.Metric]:
    """Returns the model's metrics, in an order on which checkpoints depend.

    It includes those that an overridden `metrics` leaves out, and those inside other metrics.
    """
    found: dict[int, keras.Metric] = {}
    waiting = [*model.metrics, *model._get_own_metrics()]
    waiting += [metric for layer in all_layers(model) for metric in layer._metrics]
    for metric in waiting:
        if id(metric) not in found:
            found[id(metric)] = metric
            waiting += getattr(metric, "metrics", metric._metrics)
    return list(found.values())


def results_observed(metric: keras.Metric, observe: Callable[[Any], None]) -> AbstractContextManager[None]:
    """Passes each result to `observe`. Assumes that Keras puts those same tensors into a step's logs."""
    result = metric.result

    def observed() -> Any:
        values = result()
        observe(values)
        return values

    return replaced(metric, "result", observed)
