"""Training steps that users write themselves: an overridden `train_step`, or a plain function."""

from collections.abc import Iterable, Mapping
from typing import Any

import keras
import tensorflow as tf

from virtualflow import runtime
from virtualflow.compat.keras_optimizers import GradientPairs, updates_offered
from virtualflow.errors import FatalError
from virtualflow.keras.objective import Objective, Rule, Term
from virtualflow.step.compiled import CompiledStep
from virtualflow.step.graphs import depends_on_values, is_mean
from virtualflow.step.node_scope import NodeScope, Update, current_node


def apply_gradients(optimizer: keras.Optimizer, grads_and_vars: Iterable[tuple[Any, Any]], weight: Any = None) -> None:
    """`optimizer.apply_gradients`, with a `weight` for use in a custom step.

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
        raise FatalError("Gradients are applied in a branch, a loop or a nested tf.function. Apply them outside it.")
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


def overridden_step(objective: Objective, data: Any, node: NodeScope) -> Mapping[str, Any] | None:
    """Runs the model's own step, in which every compiled loss that is used must combine as a mean over examples."""
    model = objective.model
    objective.terms = []

    def as_mean(term: Term) -> tf.Tensor:
        index = len(objective.terms)
        objective.terms.append(term)
        if objective.rules.get(index) == "ratio" and term.ratio:
            numerator, count = term.ratio
            return tf.math.divide_no_nan(numerator, node.total(count)) / tf.cast(node.share, count.dtype)
        if term.trusted or not term.call or objective.virtual_nodes == 1:
            return term.value
        if objective.takes_whole(index) or (term.of_keras and term.rule is None):
            if not node.updates:
                return objective.on_whole_batch(node, *term.call)
            runtime.current().warn(
                "CoupledLoss", f"{term.name} comes after an update, so it sees one virtual node's examples at a time."
            )
        return term.value

    def take_update(optimizer: keras.Optimizer, pairs: GradientPairs) -> bool:
        if is_in_step := current_node() is not None:
            objective.calls_optimizer = True
            apply_gradients(optimizer, pairs)
        return is_in_step

    if objective.class_weight:
        data = objective.unpack(data)
    with objective.passing_losses_through(as_mean), updates_offered(take_update):
        logs: Mapping[str, Any] | None = (model.train_step if objective.training else model.test_step)(data)
    return logs


def rules_of_overridden_step(objective: Objective, step: CompiledStep) -> dict[int, Rule]:
    """For a step that has been traced: the compiled losses that are no plain means."""
    if objective.virtual_nodes == 1 or step.has_denominators:
        return {}
    odd = [term for term in objective.terms if term.trusted and term.rule != "mean"]
    if odd and not step.optimizers:
        runtime.current().warn(
            "CoupledMetric",
            f"{odd[0].name} is masked, weighted or summed, but a custom step's results are averaged by examples. "
            "Track it with sample_weight=, or remove test_step.",
        )
    if not step.optimizers:
        return {}
    if summed := [term.name for term in odd if term.rule == "sum"]:
        raise FatalError(f"{summed[0]} is summed, but a custom step's gradients are averaged. Make it a mean.")
    rules: dict[int, Rule] = {}
    for index, term in enumerate(objective.terms):
        if term.ratio and depends_on_values(term.ratio[1]) and (term.trusted or not objective.whole_batch_loss):
            rules[index] = "ratio"
        # Whoever calls `vf.apply_gradients` vouches for a mean.
        elif objective.calls_optimizer and not (term.rule or term.of_keras or is_mean(term.value)):
            rules[index] = "whole"
    return rules
