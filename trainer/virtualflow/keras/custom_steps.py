"""Training steps that users write themselves: an overridden `train_step`, or a plain function."""

from collections.abc import Iterable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from virtualflow import runtime
from virtualflow.errors import FatalError
from virtualflow.keras.objective import Objective, Term
from virtualflow.step.batch import Batch, Source, gather, rows_of
from virtualflow.step.compiled import CompiledStep
from virtualflow.step.node_scope import NodeScope, Update, current_node
from virtualflow.step.streams import Stream

_REPEATS = 8


def apply_gradients(optimizer: keras.Optimizer, grads_and_vars: Iterable[tuple[Any, Any]], weight: Any = None) -> None:
    """Takes the place of `optimizer.apply_gradients` in a custom step, and is the same as it outside a `vf` call.

    The gradients must be those of a mean over the examples that the step was given. They are averaged over the virtual
    nodes and applied once; the code that follows sees the updated weights. If the loss is a mean over something else,
    such as valid tokens, pass their number as `weight`.
    """
    pairs = list(grads_and_vars)
    node = current_node()
    if node is None:
        optimizer.apply_gradients(pairs)
        return
    if not node.at_top_level:
        raise FatalError("vf.apply_gradients is called in a branch, a loop or a nested tf.function. Call it outside.")
    gradients = [g if g is None or isinstance(g, tf.IndexedSlices) else tf.convert_to_tensor(g) for g, _ in pairs]
    for gradient in gradients:
        if gradient is not None and "clip_by_" in gradient.name and "gradient" not in gradient.name:
            raise FatalError(
                "The step clips its gradients, which would clip each virtual node's and not the whole batch's. "
                "Give the optimizer clipnorm, global_clipnorm or clipvalue instead."
            )
    share = node.share if weight is None else tf.reduce_sum(tf.cast(weight, tf.float64)) / node.batch_rows
    gradients = [gradient if gradient is None else _weighted(gradient, share) for gradient in gradients]
    node.submit(Update(optimizer, [variable for _, variable in pairs], gradients, None if weight is None else share))


def _weighted(gradient: Any, share: tf.Tensor) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(_weighted(gradient.values, share), gradient.indices, gradient.dense_shape)
    # A mean over no tokens is NaN, and must count for nothing.
    return tf.math.multiply_no_nan(gradient, tf.cast(share, gradient.dtype))


def check_losses_are_means(step: CompiledStep, source: Source) -> None:
    """On the same rows repeated, the gradient of a mean stays as it is or loses noise, and that of a sum grows."""
    leaves = source.sample(2)

    def norms(times: int) -> Any:
        batch = Batch.whole([gather(leaf, np.tile(np.arange(rows_of(leaves)), times)) for leaf in leaves], 1)
        return np.mean([step.gradient_norms(batch, Stream((draw,))) for draw in range(3)], axis=0)

    for once, repeated in zip(norms(1), norms(_REPEATS), strict=True):
        if repeated > 2 * once:
            message = (
                f"A gradient of the step grows {repeated / once:.1f}-fold when its rows are repeated {_REPEATS} times, "
                "so its loss seems to be a sum, or divided by a constant. vf.apply_gradients needs a mean over the "
                "rows that the step is given: use ops.mean, and multiply by the global batch size if you want the sum."
            )
            if np.isclose(repeated, _REPEATS * once, rtol=0.05):
                raise FatalError(message)
            runtime.current().warn("SummedLoss", message)


def overridden_step(objective: Objective, data: Any, node: NodeScope) -> Mapping[str, Any] | None:
    """Runs the model's own step, and checks that the compiled losses that it uses are means over examples."""
    model = objective.model
    terms: list[Term] = []

    def note(term: Term) -> tf.Tensor:
        terms.append(term)
        return term.value

    if objective.class_weight:
        data = objective.unpack(data)
    with objective.passing_losses_through(note):
        logs: Mapping[str, Any] | None = (model.train_step if objective.training else model.test_step)(data)
    odd = [term.name for term in terms if term.trusted and term.rule != "mean"]
    if odd and objective.virtual_nodes > 1:
        problem = f"{odd[0]} is masked, weighted or summed, but a custom step's results are averaged by examples. "
        if not objective.training:
            runtime.current().warn("CoupledMetric", problem + "Track it with sample_weight=, or remove test_step.")
        elif node.updates and all(update.denominator is None for update in node.updates):
            raise FatalError(problem + "Make it a mean, and pass what it is divided by to vf.apply_gradients(weight=).")
    return logs
