"""Writing some rows of a table, with no shape that depends on the data and no order left to chance.

Under determinism TensorFlow's own scatter copies a GPU's whole table to the host and back.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from virtualflow.backends.tensorflow.internals.keras_optimizers import assign_sub_wrapped
from virtualflow.backends.tensorflow.internals.tf_ops import optimization_barrier
from virtualflow.backends.tensorflow.step.functions.xla import call_compiled
from virtualflow.core.summands import RepeatedRows


def padded_to_a_power_of_two(rows: RepeatedRows) -> RepeatedRows:
    """Adds zeros for row 0, so that batches of any length need few compilations."""
    count = rows.indexes.shape[0]
    spare = (1 << max(count - 1, 0).bit_length()) - count
    if not spare:
        return rows
    return RepeatedRows(*(tf.pad(part, [[0, spare]] + [[0, 0]] * (part.shape.rank - 1)) for part in rows))


def first_places(indexes: tf.Tensor) -> tf.Tensor:
    """Returns a number below the count of the indexes for each of them. Equal indexes get equal numbers."""
    return tf.searchsorted(tf.sort(indexes), indexes)


def totalled(rows: RepeatedRows, places: tf.Tensor) -> RepeatedRows:
    """Returns the rows with each repeat holding the whole sum of that row's values."""
    sums = tf.math.unsorted_segment_sum(rows.values, places, rows.indexes.shape[0])
    return RepeatedRows(rows.indexes, tf.gather(sums, places))


def subtracting_totals_once(optimizer: keras.Optimizer) -> AbstractContextManager[None]:
    """Surrounds the trace of an update from `totalled` rows."""

    def assign_sub(plainly: Callable[..., None], variable: Any, change: Any) -> None:
        if isinstance(change, tf.IndexedSlices):
            table = variable.value if isinstance(variable, keras.Variable) else variable
            call_compiled(partial(_subtract_once, table), change.indices, change.values)
        else:
            plainly(variable, change)

    return assign_sub_wrapped(optimizer, assign_sub)


def _subtract_once(table: tf.Variable, indexes: tf.Tensor, totals: tf.Tensor) -> None:
    # Fused into the scatters, this would read the table after they had begun, and XLA would copy it for that.
    rows = optimization_barrier(tf.gather(table, indexes) - totals)
    # A row's repeats are all equal, so it does not matter who writes first. But XLA sees that only of min and max.
    table.scatter_min(tf.IndexedSlices(tf.fill(tf.shape(rows), float("-inf")), indexes))
    table.scatter_max(tf.IndexedSlices(rows, indexes))
