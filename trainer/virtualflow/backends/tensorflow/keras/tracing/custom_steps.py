"""Training steps that users write themselves: an overridden `train_step`, or a plain function."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from virtualflow.backends.tensorflow.internals.keras_optimizers import GradientPairs, updates_offered
from virtualflow.backends.tensorflow.keras.tracing.objective import Objective
from virtualflow.backends.tensorflow.step.node.node_scope import NodeScope, Update, current_node
from virtualflow.backends.tensorflow.step.sharding.collectives import scaled
from virtualflow.backends.tensorflow.step.sharding.kinds import Averaged, Ratio
from virtualflow.core.errors import FatalError


def apply_gradients(optimizer: keras.Optimizer, grads_and_vars: Iterable[tuple[Any, Any]], weight: Any = None) -> None:
    """`optimizer.apply_gradients`, which a custom step may just as well call itself.

    The virtual nodes' gradients are combined into the whole batch's and applied once; the code that follows sees the
    updated weights. `weight` is not needed and has no effect: what the loss is a mean over is read from the trace.
    """
    pairs = list(grads_and_vars)
    node = current_node()
    if node is None:
        optimizer.apply_gradients(pairs)
        return
    if not node.at_top_level:
        raise FatalError("Gradients are applied in a branch, a loop or a nested tf.function. Apply them outside it.")
    gradients = [g if g is None or isinstance(g, tf.IndexedSlices) else tf.convert_to_tensor(g) for g, _ in pairs]
    partitioner, denominator = node.partitioner, None
    kinds = [partitioner.kind(getattr(gradient, "values", gradient)) for gradient in gradients if gradient is not None]
    part = partitioner.part
    with partitioner.paused():
        ratio = next(iter(kinds), None)
        if isinstance(ratio, Ratio) and all(isinstance(kind, Ratio) and kind.weight is ratio.weight for kind in kinds):
            # Dividing after the sum saves the exchange of the counts.
            factor, denominator = (tf.cast(each, tf.float64) / node.batch_rows for each in (ratio.weight, ratio.count))
            part = partial(scaled, scale=lambda values: values * tf.cast(factor, values.dtype))
        parts = [gradient if gradient is None else part(gradient) for gradient in gradients]
    node.submit(Update(optimizer, [variable for _, variable in pairs], parts, denominator))


def overridden_step(objective: Objective, data: Any, node: NodeScope) -> Mapping[str, Any] | None:
    """Runs the model's own `train_step` or `test_step` as one virtual node."""
    model, partitioner = objective.model, node.partitioner

    def as_mean(term: tf.Tensor) -> tf.Tensor:
        """Makes a masked loss a mean over rows, which a step can add to others and log with no further exchange."""
        if not isinstance(partitioner.kind(term), Ratio):
            return term
        with partitioner.paused():
            return partitioner.mark(partitioner.part(term) / tf.cast(node.share, term.dtype), Averaged())

    def take_update(optimizer: keras.Optimizer, pairs: GradientPairs) -> bool:
        if is_in_step := current_node() is not None:
            apply_gradients(optimizer, pairs)
        return is_in_step

    if objective.class_weight:
        data = objective.unpack(data)
    with objective.running_model(node), objective.passing_losses_through(node, as_mean), updates_offered(take_update):
        logs: Mapping[str, Any] | None = (model.train_step if objective.training else model.test_step)(data)
    return logs
