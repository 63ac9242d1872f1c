"""Keras's training and test steps, as one virtual node's part of the step on the whole batch.

Keras's loss is a sum of terms, and the partitioner knows how the nodes' values of each combine. Most are a numerator
over a denominator: rows, valid tokens, or weights. A node's part of such a term is its numerator over the whole batch's
denominator. Rows are known in advance. Any other denominator is divided by after the sum if its term stands alone, and
is otherwise added up first, in an exchange of its own.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from virtualflow.backends.tensorflow.internals import keras_losses, keras_models
from virtualflow.backends.tensorflow.internals.keras_metrics import loss_tracker
from virtualflow.backends.tensorflow.keras.tracing.known_layers import known_layers
from virtualflow.backends.tensorflow.step.node.node_scope import NodeScope, Update
from virtualflow.backends.tensorflow.step.sharding.kinds import Averaged, Ratio, Sharded, Sizes, Summed
from virtualflow.backends.tensorflow.step.sharding.partitioner import Partitioner
from virtualflow.core.errors import FatalError


def from_keras(thing: Any) -> bool:
    """Returns whether a loss or metric, and the function that it wraps, are Keras's own."""
    wrapped = keras_losses.wrapped_function(thing)
    return thing.__module__.startswith("keras.") and (wrapped is None or from_keras(wrapped))


def overrides(model: keras.Model, method: str) -> bool:
    return getattr(getattr(model, method), "__func__", None) is not getattr(keras.Model, method)


def _output_loss(partitioner: Partitioner, loss: keras.Loss, y_true: Any, y_pred: Any, weights: Any) -> tf.Tensor:
    """Calls a compiled loss. If it gives each row values of its own, Keras's mean of them is marked as what it is.

    Followed operation by operation, a masked mean would need the mask's sum before it could weight the rows.
    """
    mask, rows = keras_models.mask_of(y_pred), None
    is_mean = type(loss).__call__ is keras.Loss.__call__ and loss.reduction not in ("sum", "none", None)

    def pause_if_by_rows(values: Any) -> None:
        nonlocal mask, rows
        if partitioner.is_per_node(values) and values.shape.rank:
            partitioner.mark_rows(values)
        if (own_mask := keras_models.mask_of(values)) is not None:
            mask = own_mask if mask is None else mask & own_mask
        if is_mean and all(
            _lines_up(partitioner, each, values) for each in (values, mask, weights) if each is not None
        ):
            rows = values
            stack.enter_context(partitioner.paused())

    with ExitStack() as stack:
        stack.enter_context(keras_losses.unreduced_values_observed(loss, pause_if_by_rows))
        value = loss(y_true, y_pred, weights)
        if rows is None:
            return value
        if loss.reduction == "mean_with_sample_weight" and (weights is not None or mask is not None):
            masked = keras_losses.masked_weights(weights, mask, value.dtype, loss.reduction)
            count = tf.reduce_sum(tf.cast(masked, value.dtype))
        elif mask is not None:
            count = tf.reduce_sum(tf.cast(mask, value.dtype))
        else:
            count, kind = tf.cast(tf.size(rows), value.dtype), partitioner.kind(rows)
            if isinstance(kind, Sharded) and kind.order.selection is None:
                partitioner.mark(count, Sizes(np.array(True)))
                return partitioner.mark(value, Averaged(None if from_keras(loss) else (value * count, count)))
        return partitioner.mark(value, Ratio(count, count, value * count))


def _lines_up(partitioner: Partitioner, tensor: Any, values: Any) -> bool:
    """Returns whether Keras multiplies the two row by row. It drops a last axis of length 1 to match their ranks."""
    kind = partitioner.kind(tensor)
    if not (isinstance(kind, Sharded) and kind.axis == 0 and kind == partitioner.kind(values)):
        return False
    shorter, longer = sorted((tensor.shape, values.shape), key=len)
    return bool(len(shorter) == len(longer) or (len(shorter) + 1 == len(longer) and longer[-1] == 1))


def _class_weights(y: Any, class_weight: Mapping[int, float]) -> tf.Tensor:
    if keras.tree.is_nested(y):
        raise FatalError("class_weight needs a model with one output. Pass sample_weight instead.")
    if y.shape.rank >= 2:
        y = tf.squeeze(y, -1) if y.shape[-1] == 1 else tf.argmax(y, -1)
    classes = tf.cast(tf.round(y) if y.dtype.is_floating else y, tf.int64)
    first, last = min(0, *map(int, class_weight)), max(map(int, class_weight))
    table = tf.constant(
        [class_weight.get(label, 1.0) for label in range(first, last + 1)] + [1.0], keras.config.floatx()
    )
    return tf.gather(table, tf.where((classes >= first) & (classes <= last), classes, last + 1) - first)


@dataclass
class Objective:
    """Takes the place of Keras's `train_step` or `test_step` on one virtual node."""

    model: keras.Model
    training: bool
    class_weight: Mapping[int, float] | None = None
    loss_per_node: bool = False
    """Whether the model and its loss take each virtual node for a batch of its own, wherever they cross rows."""
    norms_per_node: bool = False
    """Whether batch normalization takes each virtual node for a batch of its own, unless it is synchronized."""

    def __call__(self, data: Any, node: NodeScope) -> Mapping[str, Any] | None:
        model, partitioner = self.model, node.partitioner
        x, y, weights = self.unpack(data)
        divisor = None

        def part(term: tf.Tensor, alone: bool) -> tf.Tensor:
            nonlocal divisor
            kind = partitioner.kind(term)
            if term.shape.rank != 0:
                return term
            with partitioner.paused():
                if isinstance(kind, Averaged) and kind.fraction:
                    numerator, count = (tf.cast(each, term.dtype) for each in kind.fraction)
                    if not alone:
                        rows = tf.cast(partitioner.of_all_rows(kind.fraction[1]), term.dtype)
                        return partitioner.mark(tf.math.divide_no_nan(numerator, rows), Summed())
                elif isinstance(kind, Ratio) and alone:
                    numerator, count = partitioner.numerator(term), tf.cast(kind.count, term.dtype)
                else:
                    return partitioner.part(term)
                # A guess that is the same on all nodes keeps float16 gradients in the range that they have in Keras.
                guess = tf.cast(node.batch_rows, count.dtype) * _positions(y, count.dtype)
                divisor = count / guess
                return partitioner.mark(numerator / guess, Summed())

        with tf.GradientTape() as tape, self.running_model(node):
            y_pred = keras_models.forward(model, x, self.training)
            for output in filter(partitioner.is_per_node, keras.tree.flatten(y_pred)):
                partitioner.mark_rows(output)
            loss = self._loss(x, y, y_pred, weights, node, part)
            scaled = model.optimizer.scale_loss(loss) if self.training else loss
        if self.training and (variables := model.trainable_weights):
            gradients = tape.gradient(scaled, variables)
            parts = [gradient if gradient is None else partitioner.part(gradient) for gradient in gradients]
            node.submit(Update(model.optimizer, variables, parts, divisor))
        self._track(loss, node, divisor)
        logs: Mapping[str, Any] = model.compute_metrics(x, y, y_pred, sample_weight=weights)
        return logs

    def unpack(self, data: Any) -> tuple[Any, Any, Any]:
        x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
        if not self.class_weight:
            return x, y, weights
        if weights is not None:
            raise FatalError("class_weight and sample weights were both given. Multiply them into sample weights.")
        return x, y, _class_weights(y, self.class_weight)

    @contextmanager
    def running_model(self, node: NodeScope) -> Iterator[None]:
        with node.partitioner.per_node(self.loss_per_node), known_layers(node, self.norms_per_node):
            yield

    def passing_losses_through(
        self, node: NodeScope, take: Callable[[tf.Tensor], tf.Tensor] = lambda term: term
    ) -> AbstractContextManager[None]:
        """Replaces the value of each loss that the model was compiled with by `take(value)`."""
        measure = partial(_output_loss, node.partitioner)
        return keras_losses.output_losses_wrapped(self.model, lambda *arguments: take(measure(*arguments)))

    def _loss(
        self, x: Any, y: Any, y_pred: Any, weights: Any, node: NodeScope, part: Callable[[tf.Tensor, bool], tf.Tensor]
    ) -> tf.Tensor:
        """Works like Keras's `compute_loss`, with each term replaced by `part(term, whether it is the only one)`."""
        model = self.model
        if overrides(model, "compute_loss"):
            with self.passing_losses_through(node):
                return part(keras_losses.compute_loss(model, x, y, y_pred, weights, self.training), True)
        compiled, added = keras_losses.compiled_loss(model), model.losses
        if compiled is None and not added:
            raise FatalError("The model has no loss to compute. Pass targets, and loss= to compile().")
        parts: list[tf.Tensor] = []

        def take(term: tf.Tensor) -> tf.Tensor:
            parts.append(part(term, len(added) + len(keras_losses.output_losses(model)) == 1))
            return parts[-1]

        with self.passing_losses_through(node, take):
            total = [value for value in [compiled and compiled(y, y_pred, weights)] if value is not None]
        for value in added:
            value = tf.reduce_sum(tf.cast(value, keras.config.floatx())) if value.shape.rank != 0 else value
            total.append(tf.cast(take(value), keras.config.floatx()))
        if len({value.shape.rank == 0 for value in parts}) > 1:
            raise FatalError('A loss with reduction=None is added to a scalar loss. Use reduction="sum" or "mean".')
        return sum(total[1:], total[0])

    def _track(self, loss: tf.Tensor, node: NodeScope, divisor: tf.Tensor | None) -> None:
        tracker = loss_tracker(self.model)
        rows, batch_rows = (tf.cast(count, tracker.dtype) for count in (node.rows, node.batch_rows))
        if loss.shape.rank:
            tracker.update_state(loss, sample_weight=rows)
            return
        tracker.total.assign_add(tf.cast(loss, tracker.dtype) * batch_rows)
        tracker.count.assign_add(rows)
        if divisor is not None:
            node.divisors[id(tracker.total)] = divisor


def _positions(y: Any, dtype: tf.DType) -> Any:
    """Returns the length of the targets' sequences, or 1 if they have none."""
    first = keras.tree.flatten(y)[0]
    if isinstance(first, tf.Tensor) and first.shape.rank >= 2:
        return tf.cast(tf.maximum(tf.shape(first)[1], 1), dtype)
    return 1.0
