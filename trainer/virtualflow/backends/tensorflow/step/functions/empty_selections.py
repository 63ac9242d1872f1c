"""Keeps oneDNN away from the gradients that it cannot take of no rows.

A model may select rows by their values, as a mixture of experts does. A virtual node can then have none, where the
whole batch has some. Given no rows, oneDNN's gradient of max pooling aborts the process, and that of a convolution with
a bias fails. TensorFlow uses each only if it is fed directly by its partner, so an operation is put between the two.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import tensorflow as tf

from virtualflow.backends.tensorflow.internals.tf_ops import (
    filter_gradient_wrapped,
    max_pool_3d_gradient_wrapped,
    max_pool_gradient_wrapped,
)
from virtualflow.backends.tensorflow.step.functions.graphs import DATA_DEPENDENT, ancestors


@contextmanager
def allowing_no_rows() -> Iterator[None]:
    """Surrounds a trace. It changes only the gradients of operations whose input comes from such a selection."""
    unselected: set[tf.Operation] = set()

    def apart(place: int, gradient: Callable[..., tf.Tensor], *operands: Any, **options: Any) -> tf.Tensor:
        inputs, changed = operands[0], list(operands)
        before = ancestors([inputs], unselected) if tf.is_symbolic_tensor(inputs) else []
        if any(DATA_DEPENDENT.search(operation.type) for operation in before):
            changed[place], changed[0] = tf.identity_n([operands[place], inputs])  # One of a single input is pruned.
        else:
            unselected.update(before)
        return gradient(*changed, **options)

    with (
        max_pool_gradient_wrapped(partial(apart, 1)),
        max_pool_3d_gradient_wrapped(partial(apart, 1)),
        filter_gradient_wrapped(partial(apart, 2)),
    ):
        yield
