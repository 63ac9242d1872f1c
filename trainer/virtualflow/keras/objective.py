"""Keras's training and test steps, as one virtual node's part of the step on the whole batch.

Keras's loss is a sum of terms, each a numerator over a denominator: rows, valid tokens, or weights. A node's part of a
term is its numerator over the whole batch's denominator. Rows are known in advance. Any other denominator is divided by
after the sum if its term stands alone, and is otherwise added up first, in an exchange of its own. A term
that has no such form is computed on the whole batch, by `step.whole_batch`.
"""

import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import keras
import tensorflow as tf

from virtualflow.compat import keras_losses, keras_models
from virtualflow.compat.keras_metrics import loss_tracker
from virtualflow.errors import FatalError
from virtualflow.step.batch import Layout, leaves_of
from virtualflow.step.graphs import are_distinct, as_ratio
from virtualflow.step.node_scope import NodeScope, Update
from virtualflow.step.whole_batch import over_batch

Rule = Literal["mean", "sum", "ratio", "whole"]
"""How nodes' values of a term combine: by rows, added, as summed numerators over summed denominators, or not at all."""


@dataclass
class Term:
    """One summand of the loss: an output's loss, a regularizer, or a value given to `add_loss`."""

    name: str
    value: tf.Tensor
    """As Keras computes it on this node's rows."""
    rule: Rule | None
    """None if only a trial can tell. `decomposition` runs that."""
    ratio: tuple[tf.Tensor, tf.Tensor] | None = None
    trusted: bool = False
    """Whether it is known to treat examples separately."""
    call: tuple[Callable[..., tf.Tensor], tuple[Any, ...]] | None = None
    """The function and the arguments that gave the value, if it could be given the whole batch's in their place."""
    of_keras: bool = False


def from_keras(thing: Any) -> bool:
    """Whether a loss or metric, and the function that it wraps, are Keras's own."""
    wrapped = keras_losses.wrapped_function(thing)
    return thing.__module__.startswith("keras.") and (wrapped is None or from_keras(wrapped))


def overrides(model: keras.Model, method: str) -> bool:
    return getattr(getattr(model, method), "__func__", None) is not getattr(keras.Model, method)


def _opaque(name: str, value: tf.Tensor) -> Term:
    return Term(name, value, None, as_ratio(value))


def _measure(loss: keras.Loss, *arguments: Any) -> Term:
    return replace(_with_denominator(loss, *arguments), call=(loss, arguments), of_keras=from_keras(loss))


def _with_denominator(loss: keras.Loss, y_true: Any, y_pred: Any, weights: Any) -> Term:
    """Calls a loss, and finds what Keras divided it by."""
    mask = keras_models.mask_of(y_pred)
    with keras_losses.unreduced_values(loss) as seen:
        value = loss(y_true, y_pred, weights)
    name = f"The loss {loss.name}"
    if len(seen) != 1 or len(seen[0].shape) == 0 or type(loss).__call__ is not keras.Loss.__call__:
        return _opaque(name, value)
    trusted = from_keras(loss) and not isinstance(loss, keras.losses.Circle)
    if loss.reduction in ("sum", "none", None):
        return Term(name, value, "sum", trusted=trusted)
    if (own_mask := keras_models.mask_of(seen[0])) is not None:
        mask = own_mask if mask is None else mask & own_mask
    if loss.reduction == "mean_with_sample_weight" and (weights is not None or mask is not None):
        masked = keras_losses.masked_weights(weights, mask, value.dtype, loss.reduction)
        count = tf.reduce_sum(tf.cast(masked, value.dtype))
    elif mask is not None:
        count = tf.reduce_sum(tf.cast(mask, value.dtype))
    elif trusted:
        return Term(name, value, "mean", trusted=True)
    else:
        count = tf.cast(tf.size(seen[0]), value.dtype)
    return Term(name, value, "ratio", (value * count, count), trusted)


def _class_weights(y: Any, class_weight: Mapping[int, float]) -> tf.Tensor:
    if keras.tree.is_nested(y):
        raise FatalError("class_weight needs a model with one output. Pass sample_weight instead.")
    if y.shape.rank >= 2:
        y = tf.squeeze(y, -1) if y.shape[-1] == 1 else tf.argmax(y, -1)
    classes = tf.cast(tf.round(y) if y.dtype.is_floating else y, tf.int64)
    known = max(map(int, class_weight)) + 1
    table = tf.constant([class_weight.get(index, 1.0) for index in range(known + 1)], keras.config.floatx())
    return tf.gather(table, tf.where((classes >= 0) & (classes < known), classes, known))


def _note_sparse(optimizer: keras.Optimizer, gradients: list[Any]) -> None:
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    clips = any(each.clipnorm or each.clipvalue or each.global_clipnorm for each in (optimizer, inner))
    sums_first = type(inner) in (keras.optimizers.SGD, keras.optimizers.Lion) and not clips
    sparse = [gradient for gradient in gradients if isinstance(gradient, tf.IndexedSlices)]
    if not sums_first and not all(are_distinct(gradient.indices) for gradient in sparse):
        warnings.warn(
            "An embedding's gradient is summed before the optimizer sees it, as on Keras's other backends. On "
            "TensorFlow, model.fit squares and clips each occurrence of a token by itself, so its updates "
            "differ where a batch holds a token twice.",
            stacklevel=1,
        )


@dataclass
class Objective:
    """Takes the place of Keras's `train_step` or `test_step` on one virtual node."""

    model: keras.Model
    training: bool
    virtual_nodes: int
    class_weight: Mapping[int, float] | None = None
    whole_batch_loss: bool = False
    """Whether every term that might couple examples is computed on the whole batch, if it can be."""
    rules: dict[int, Rule] = field(default_factory=dict)
    """By the index of the term, in place of its own."""
    terms: list[Term] = field(default_factory=list)
    """Of the last trace."""
    calls_optimizer: bool = False
    """Whether the model's own step gives its gradients straight to an optimizer."""

    def __call__(self, data: Any, node: NodeScope) -> Mapping[str, Any] | None:
        model = self.model
        x, y, weights = self.unpack(data)
        divisor = None
        self.terms = []

        def part(index: int, term: Term, alone: bool) -> tf.Tensor:
            nonlocal divisor
            self.terms.append(term)
            rule = self.rules.get(index) or term.rule or "mean"
            if rule == "sum" or self.virtual_nodes == 1:
                return term.value
            if rule in ("mean", "whole") or term.ratio is None:
                return term.value * tf.cast(node.share, term.value.dtype)
            numerator, count = term.ratio
            if not alone:
                return tf.math.divide_no_nan(numerator, node.total(count))
            # A guess that is the same on all nodes keeps float16 gradients in the range that they have in Keras.
            guess = tf.cast(node.batch_rows, count.dtype) * _positions(y, count.dtype)
            divisor = count / guess
            return numerator / guess

        with tf.GradientTape() as tape:
            y_pred = keras_models.forward(model, x, self.training)
            loss = self.loss(x, y, y_pred, weights, node, part)
            scaled = model.optimizer.scale_loss(loss) if self.training else loss
        if node.counting:
            return None
        if self.training and (variables := model.trainable_weights):
            gradients = tape.gradient(scaled, variables)
            _note_sparse(model.optimizer, gradients)
            node.submit(Update(model.optimizer, variables, gradients, divisor))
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

    def loss(
        self, x: Any, y: Any, y_pred: Any, weights: Any, node: NodeScope, part: Callable[[int, Term, bool], tf.Tensor]
    ) -> tf.Tensor:
        """Keras's `compute_loss`, with each term replaced by `part(index, term, whether it is the only one)`."""
        model = self.model
        compiled = keras_losses.compiled_loss(model)
        if overrides(model, "compute_loss"):
            return part(0, self._overridden(node, x, y, y_pred, weights), True)
        added = model.losses
        if compiled is None and not added:
            raise FatalError("The model has no loss to compute. Pass targets, and loss= to compile().")
        parts: list[tf.Tensor] = []

        def take(term: Term) -> tf.Tensor:
            count = len(added) + len(keras_losses.output_losses(model))
            if term.call and not term.trusted and self.takes_whole(len(parts)):
                term = Term(term.name, self.on_whole_batch(node, *term.call), "mean", trusted=True)
            parts.append(part(len(parts), term, count == 1))
            return parts[-1]

        with self.passing_losses_through(take):
            total = [value for value in [compiled and compiled(y, y_pred, weights)] if value is not None]
        node.additive |= {id(metric.total) for metric in (compiled.metrics if compiled else ())}
        penalties = _count_regularizers(model)
        for index, value in enumerate(added):
            value = tf.reduce_sum(tf.cast(value, keras.config.floatx())) if value.shape.rank else value
            if index >= len(added) - penalties:
                term = Term("A regularizer", value, "mean", trusted=True)
            else:
                term = _opaque(f"The value given to add_loss at {value.op.name}", value)
            total.append(tf.cast(take(term), keras.config.floatx()))
        if len({value.shape.rank == 0 for value in parts}) > 1:
            raise FatalError('A loss with reduction=None is added to a scalar loss. Use reduction="sum" or "mean".')
        return sum(total[1:], total[0])

    def passing_losses_through(self, take: Callable[[Term], tf.Tensor]) -> AbstractContextManager[None]:
        """Makes the value of each loss that the model was compiled with `take(term)`."""
        return keras_losses.output_losses_wrapped(self.model, lambda *arguments: take(_measure(*arguments)))

    def takes_whole(self, index: int) -> bool:
        return self.virtual_nodes > 1 and (self.whole_batch_loss or self.rules.get(index) == "whole")

    def on_whole_batch(self, node: NodeScope, function: Callable[..., tf.Tensor], arguments: Any) -> tf.Tensor:
        """`function` on all nodes' nested `arguments`, with their masks. Nodes combine the result as they do a mean."""
        layout, leaves = Layout.of(arguments, lambda leaf: leaf), leaves_of(arguments)
        masks = {index: mask for index, leaf in enumerate(leaves) if (mask := keras_models.mask_of(leaf)) is not None}

        def of_leaves(*tensors: tf.Tensor) -> tf.Tensor:
            for index, mask in zip(masks, tensors[len(leaves) :], strict=True):
                keras_models.set_mask(tensors[index], mask)
            return function(*layout.nest(tensors))

        return over_batch(node, self.model, of_leaves, [*leaves, *masks.values()], self.training)

    def _overridden(self, node: NodeScope, *arguments: Any) -> Term:
        name, model = "The model's compute_loss", self.model
        compute = partial(keras_losses.compute_loss, model, training=self.training)
        # What layers have given to `add_loss` belongs to this node's trace.
        movable = len(model.losses) == _count_regularizers(model)
        if movable and self.takes_whole(0):
            return Term(name, self.on_whole_batch(node, compute, arguments), "mean", trusted=True)
        masked: list[str] = []

        def note(term: Term) -> tf.Tensor:
            masked.extend([term.name] * (term.rule == "ratio" and term.trusted and self.virtual_nodes > 1))
            return term.value

        with self.passing_losses_through(note):
            value = compute(*arguments)
        if masked and not movable:
            raise FatalError(
                f"{masked[0]} is divided by a mask or by weights inside an overridden compute_loss, in a model that "
                "also uses add_loss. Leave compute_loss alone, and add all further terms with add_loss."
            )
        term = Term(name, value, "sum") if value.shape.rank else _opaque(name, value)
        return replace(term, rule="whole" if masked else term.rule, call=(compute, arguments) if movable else None)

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


def _count_regularizers(model: keras.Model) -> int:
    return sum(variable.regularizer is not None for variable in model.trainable_weights)


def _positions(y: Any, dtype: tf.DType) -> Any:
    """The length of the targets' sequences, if they have any."""
    first = keras.tree.flatten(y)[0]
    if isinstance(first, tf.Tensor) and first.shape.rank >= 2:
        return tf.cast(tf.maximum(tf.shape(first)[1], 1), dtype)
    return 1.0
