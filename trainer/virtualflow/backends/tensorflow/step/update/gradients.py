"""One use of an optimizer: what each virtual node contributes to it, and applying the sum."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import keras
import tensorflow as tf

from virtualflow.backends.tensorflow.internals.keras_optimizers import (
    GradientPairs,
    update_steps_wrapped,
    without_replica_sum,
)
from virtualflow.backends.tensorflow.step.functions.xla import call_compiled
from virtualflow.backends.tensorflow.step.node.node_scope import Update
from virtualflow.backends.tensorflow.step.sums import merged
from virtualflow.backends.tensorflow.step.update import table_pass
from virtualflow.backends.tensorflow.step.update.row_updates import subtracting_totals_once
from virtualflow.core.summands import RepeatedRows, Rows

LARGE = 1 << 20
"""From this many elements on, a variable's gradient stays sparse if it is, and its update is worth compiling."""

_PROGRAMS = 8
"""One program would wait for the last gradient to arrive, and one for each variable would take long to compile."""

_ELEMENTWISE = ("SGD", "Adam", "AdamW", "Adamax", "Nadam", "Adagrad", "Adadelta", "RMSprop", "Lion")


@dataclass(frozen=True)
class Scattered:
    """The gradient of a small table. It is summed as a dense one, which must be made outside XLA."""

    indexes: tf.Tensor
    values: tf.Tensor
    table: keras.Variable

    def dense(self) -> tf.Tensor:
        total = tf.math.unsorted_segment_sum(self.values, self.indexes, self.table.shape[0])
        return tf.ensure_shape(total, self.table.shape)


def summands(update: Update, repeated: bool) -> list[tf.Tensor | Rows | Scattered]:
    """Returns what a virtual node contributes to an update. With `repeated`, a large table's rows are not merged."""
    gradients = [
        _summand(gradient, variable, repeated)
        for gradient, variable in zip(update.gradients, update.variables, strict=True)
        if gradient is not None
    ]
    return gradients if update.denominator is None else [update.denominator, *gradients]


def _summand(gradient: Any, variable: keras.Variable, repeated: bool) -> tf.Tensor | Rows | Scattered:
    if not isinstance(gradient, tf.IndexedSlices):
        return tf.ensure_shape(tf.convert_to_tensor(gradient), variable.shape)
    if not _stays_sparse(gradient, variable):
        return Scattered(gradient.indices, gradient.values, variable)
    rows = (RepeatedRows if repeated else merged)(tf.cast(gradient.indices, tf.int64), gradient.values)
    rows.values.set_shape([None, *variable.shape[1:]])
    return rows


def dense_rows(update: Update) -> list[int | None]:
    """Returns the table's length for each gradient that is summed as `Rows`, or None if only those rows change."""
    pairs = zip(update.gradients, update.variables, strict=True)
    lengths = [variable.shape[0] for gradient, variable in pairs if _stays_sparse(gradient, variable)]
    return [None] * len(lengths) if _touches_only_given_rows(update.optimizer) else lengths


def _stays_sparse(gradient: Any, variable: keras.Variable) -> bool:
    return isinstance(gradient, tf.IndexedSlices) and gradient.dtype == tf.float32 and _is_large(variable)


def summed_gradients(update: Update, sums: Iterator[Any]) -> list[Any]:
    """Returns the whole batch's gradient for each variable, as a tensor, `tf.IndexedSlices` or None."""
    scale = None if update.denominator is None else tf.math.reciprocal_no_nan(next(sums))

    def scaled(values: tf.Tensor) -> tf.Tensor:
        return values if scale is None else values * tf.cast(scale, values.dtype)

    def finished(total: tf.Tensor | Rows, variable: keras.Variable) -> Any:
        if isinstance(total, Rows):
            return tf.IndexedSlices(scaled(total.values), total.indexes, tf.constant(list(variable.shape)))
        return scaled(total)

    pairs = zip(update.gradients, update.variables, strict=True)
    return [None if gradient is None else finished(next(sums), variable) for gradient, variable in pairs]


def apply_update(update: Update, sums: Iterator[Any], xla: Literal["all", "large variables", "none"]) -> None:
    """Traces the optimizer on the sums. With `xla="all"` the caller compiles this trace, and gives `totalled` rows."""
    optimizer, gradients = update.optimizer, summed_gradients(update, sums)
    writes_rows = _touches_only_given_rows(optimizer)
    if not (writes_rows or (xla == "large variables" and _passes_over_tables(optimizer))):
        gradients = [None if gradient is None else tf.convert_to_tensor(gradient) for gradient in gradients]
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    patches = {"all": subtracting_totals_once, "large variables": _large_updates_compiled, "none": nullcontext}
    with without_replica_sum(inner), patches[xla](inner):  # type: ignore[operator]
        optimizer.apply(gradients, update.variables)
    for gradient, variable in zip(gradients, update.variables, strict=True):
        if writes_rows and isinstance(gradient, tf.IndexedSlices) and xla != "all":
            # After a write to some of its rows, TensorFlow would copy the whole table for every virtual node's read.
            tf.raw_ops.DisableCopyOnRead(resource=variable.value.handle)


def _is_large(variable: Any) -> bool:
    return bool(math.prod(variable.shape) >= LARGE)


def _touches_only_given_rows(optimizer: keras.Optimizer) -> bool:
    return type(optimizer) is keras.optimizers.SGD and not optimizer.momentum and _takes_gradients_as_given(optimizer)


def _passes_over_tables(optimizer: keras.Optimizer) -> bool:
    return type(optimizer) in table_pass.OPTIMIZERS and _takes_gradients_as_given(optimizer)


def _takes_gradients_as_given(optimizer: keras.Optimizer) -> bool:
    extras = "clipnorm", "clipvalue", "global_clipnorm", "gradient_accumulation_steps", "loss_scale_factor"
    return not any(getattr(optimizer, name) for name in extras)


def _large_updates_compiled(optimizer: keras.Optimizer) -> AbstractContextManager[None]:
    """Compiles the updates of large variables, so that XLA makes one pass over memory in place of a dozen.

    These updates hold no sum, so the number of threads cannot change their bits.
    """
    if not any(type(optimizer) is getattr(keras.optimizers, name) for name in _ELEMENTWISE):
        return nullcontext()

    def update(update_plainly: Callable[[GradientPairs], None], pairs: GradientPairs) -> None:
        large = [pair for pair in pairs if isinstance(pair[0], tf.Tensor) and _is_large(pair[1])]
        tables = [pair for pair in pairs if isinstance(pair[0], tf.IndexedSlices) and _passes_over_tables(optimizer)]
        taken = {id(variable) for _, variable in large + tables}
        update_plainly([pair for pair in pairs if id(pair[1]) not in taken])
        for gradient, table in tables:
            table_pass.update_in_one_pass(optimizer, update_plainly, gradient, table)
        size = -(-len(large) // _PROGRAMS)
        for start in range(0, len(large), size or 1):
            call_compiled(partial(update_plainly, large[start : start + size]))

    return update_steps_wrapped(optimizer, update)
