"""Adam's update of a large table on a CPU, in one pass over memory and with no dense gradient.

Adam changes every row in every step. XLA would make a pass for each of the variables that it writes, so the optimizer's
own `update_step` is run in a loop, on as many rows at a time as the processor's cache holds.
"""

import math
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from virtualflow.backends.tensorflow.internals.keras_optimizers import GradientPairs, writes_replaced
from virtualflow.backends.tensorflow.internals.keras_variables import stored_value
from virtualflow.backends.tensorflow.internals.tf_ops import rows_at, with_rows_at
from virtualflow.backends.tensorflow.step.functions.xla import call_compiled

OPTIMIZERS = keras.optimizers.Adam, keras.optimizers.AdamW
"""These never read a variable's old value after they have written it, for which XLA would copy it in every turn."""

ELEMENTS_AT_A_TIME = 1 << 14


def update_in_one_pass(
    optimizer: keras.Optimizer, update: Callable[[GradientPairs], None], gradient: tf.IndexedSlices, table: tf.Variable
) -> None:
    """Has the effect of `update` on the dense gradient. No row may come twice in `gradient`."""
    length, *row = table.shape
    values = tf.concat([tf.zeros([1, *row], table.dtype), gradient.values], 0)
    filled = tf.range(tf.shape(values)[0])
    places = tf.scatter_nd(gradient.indices[:, None], filled[1:], [length])
    # XLA would compile again for each count of rows. So they lie at the start of room for all, which is never touched.
    room = tf.raw_ops.Empty(shape=[length + 1, *row], dtype=table.dtype)
    values = tf.raw_ops.InplaceUpdate(x=room, i=filled, v=values)

    def update_rows(values: tf.Tensor, places: tf.Tensor, start: Any, count: int) -> None:
        with _SomeRows(table.shape, start, count) as rows, writes_replaced(optimizer, rows.read, rows.write):
            update([(tf.gather(values, rows_at(places, start, count)), table)])

    def update_all(values: tf.Tensor, places: tf.Tensor) -> None:
        count = min(max(ELEMENTS_AT_A_TIME // math.prod(row), 1), length)
        whole, rest = length - length % count, length % count

        def turn(start: tf.Tensor) -> list[tf.Tensor]:
            update_rows(values, places, start, count)
            return [start + count]

        tf.while_loop(lambda start: start < whole, turn, [0])
        if rest:
            update_rows(values, places, whole, rest)

    call_compiled(update_all, values, places)


class _SomeRows(keras.StatelessScope):
    """A scope in which each variable of the table's shape stands for some of its rows."""

    def __init__(self, shape: tf.TensorShape, start: Any, count: int) -> None:
        super().__init__()
        self._shape, self._start, self._count = shape, start, count

    def get_current_value(self, variable: keras.Variable) -> tf.Tensor | None:
        return self.read(stored_value(variable)) if self._shape == variable.shape else None

    def read(self, variable: tf.Variable) -> tf.Tensor:
        return rows_at(variable, self._start, self._count)

    def write(self, variable: tf.Variable, rows: tf.Tensor) -> None:
        variable.assign(with_rows_at(variable, self._start, rows), read_value=False)
