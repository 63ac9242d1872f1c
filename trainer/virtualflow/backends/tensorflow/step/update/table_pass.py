"""Adam's update of a large table on a CPU, in one pass over memory and with no dense gradient.

Adam changes every row in every step. XLA would make a pass for each of the variables that it writes, so the optimizer's
own `update_step` is run in a loop, on as many rows at a time as the processor's cache holds.
"""

import math
from collections.abc import Callable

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

    def update_all(values: tf.Tensor, places: tf.Tensor) -> None:
        count = min(max(ELEMENTS_AT_A_TIME // math.prod(row), 1), length)

        def turn(done: tf.Tensor) -> list[tf.Tensor]:
            # The last turn overlaps the one before. For a shorter one after the loop, XLA may copy whole variables.
            start = tf.minimum(done, length - count)
            with _SomeRows(table.shape, start, count, done) as rows, writes_replaced(optimizer, rows.read, rows.write):
                update([(tf.gather(values, rows_at(places, start, count)), table)])
            return [done + count]

        tf.while_loop(lambda done: done < length, turn, [0])

    call_compiled(update_all, values, places)


class _SomeRows(keras.StatelessScope):
    """A scope in which each variable of the table's shape stands for some of its rows. Those before `done` stay."""

    def __init__(self, shape: tf.TensorShape, start: tf.Tensor, count: int, done: tf.Tensor) -> None:
        super().__init__()
        self._shape, self._start, self._count = shape, start, count
        self._is_done = tf.reshape(start + tf.range(count) < done, [count] + [1] * (len(shape) - 1))

    def get_current_value(self, variable: keras.Variable) -> tf.Tensor | None:
        return self.read(stored_value(variable)) if self._shape == variable.shape else None

    def read(self, variable: tf.Variable) -> tf.Tensor:
        return rows_at(variable, self._start, self._count)

    def write(self, variable: tf.Variable, rows: tf.Tensor) -> None:
        rows = tf.where(self._is_done, self.read(variable), rows)
        variable.assign(with_rows_at(variable, self._start, rows), read_value=False)
