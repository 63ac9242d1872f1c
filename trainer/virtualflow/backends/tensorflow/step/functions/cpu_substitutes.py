"""Substitutes for the slowest of TensorFlow's own CPU kernels in a backward pass.

Each gives that kernel's bits, but for a large matrix's product with a single row. That rounds alike on every worker.

XLA compiles them for each shape anew, so they are used only where all axes but the first are fixed, and where the
tensor is large enough to be worth it. The first axis may follow the data, so it is padded to one of a few lengths.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from virtualflow.backends.tensorflow.internals.tf_ops import (
    batched_product_wrapped,
    matrix_product_wrapped,
    max_pool_gradient_wrapped,
)
from virtualflow.backends.tensorflow.internals.tf_tapes import is_watched

LARGE_MATRIX = 1 << 20
LARGE_EXAMPLE = 1 << 12
"""A tensor with a batch axis is large if it has this many elements for each example."""
MAX_WINDOW = 25
"""Larger pooling windows keep TensorFlow's gradient, since our graph grows with the places in a window."""
LENGTHS = np.unique(np.arange(8, dtype=np.int32)[:, None] << np.arange(29, dtype=np.int32))
"""The lengths of a first axis that XLA gets: 0 to 8, 10, 12, 14, 16, 20 and so on. Padding adds less than a quarter."""


@contextmanager
def quicker_on_cpu() -> Iterator[None]:
    """Surrounds a trace, and puts the substitutes in place."""
    with (
        matrix_product_wrapped(_matrix_product),
        batched_product_wrapped(_batched_product),
        max_pool_gradient_wrapped(_max_pool_gradient),
    ):
        yield


def _matrix_product(
    multiply: Callable[..., tf.Tensor], a: tf.Tensor, b: tf.Tensor, *rest: Any, **options: Any
) -> tf.Tensor:
    """Transposes a large kernel first, since Eigen reads its transpose slowly."""
    is_gradient = options.get("grad_a") and options.get("transpose_b")
    if is_gradient and b.dtype == tf.float32 and (b.shape.num_elements() or 0) >= LARGE_MATRIX:
        b, options["transpose_b"] = transposed(b), False
    return multiply(a, b, *rest, **options)


def transposed(kernel: Any) -> tf.Tensor:
    """XLA's transpose is several times as fast as TensorFlow's, and cannot be folded back into the product."""
    return _compiled(tf.transpose, tf.TensorSpec(kernel.shape))(tf.convert_to_tensor(kernel))


def is_transposition(operation: tf.Operation) -> bool:
    """Returns whether the operation is one that `transposed` has made."""
    if operation.type != "PartitionedCall":
        return False
    function = _compiled(tf.transpose, tf.TensorSpec(operation.inputs[0].shape))
    return bool(operation.get_attr("f").name.encode() == function.name)


def _batched_product(multiply: Callable[..., tf.Tensor], x: tf.Tensor, y: tf.Tensor, **options: Any) -> tf.Tensor:
    """Leaves a product with a transposed operand to XLA. Eigen reads such a batch one element at a time."""
    is_gradient, flags = options.get("grad_x") or options.get("grad_y"), (options.get("adj_x"), options.get("adj_y"))
    has_gradient = is_watched(x) or is_watched(y)  # XLA would then compute that too, with products that were not tried.
    if is_gradient and not has_gradient and any(flags) and x.dtype == tf.float32 and _is_large(x) and _is_large(y):
        product = _product_alike(multiply, tf.TensorSpec(x.shape), tf.TensorSpec(y.shape), *flags)
        if product is not None:
            return _in_few_lengths(product, x, y)
    return multiply(x, y, **options)


@functools.cache
def _product_alike(multiply: Callable[..., tf.Tensor], x: Any, y: Any, adj_x: bool, adj_y: bool) -> Any:
    """Returns XLA's product if it adds in Eigen's order, which follows from the matrices' shapes and the processor.

    Any other order shows in the bits of random numbers. Workers with equal numerics therefore choose alike.
    """
    with tf.init_scope():
        # An axis of unknown length takes the length that the other operand has there.
        known = tf.broadcast_static_shape(x.shape[:-2], y.shape[:-2]).as_list()
        shapes = [[each.shape[0] or known[2 - each.shape.rank] or 2, *each.shape[1:]] for each in (x, y)]
        random = np.random.default_rng(0)
        operands = [tf.constant(random.standard_normal(shape, np.float32)) for shape in shapes]
        product = _compiled(multiply, x, y, adj_x, adj_y)
        if not product.output_shapes[1:].is_fully_defined():  # Broadcasting has moved an open axis from the front.
            return None
        return product if np.array_equal(product(*operands), multiply(*operands, adj_x, adj_y)) else None


def _is_large(tensor: tf.Tensor) -> bool:
    example = tensor.shape[1:] if (tensor.shape.rank or 0) > 2 else tensor.shape
    return (example.num_elements() or 0) >= LARGE_EXAMPLE


def _max_pool_gradient(
    fallback: Callable[..., tf.Tensor],
    inputs: tf.Tensor,
    outputs: tf.Tensor,
    upstream: tf.Tensor,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: bytes,
    **options: Any,
) -> tf.Tensor:
    """Takes over if the windows lie side by side, so that no element's gradient is a sum. TensorFlow's is scalar."""
    _, height, width, _ = ksize
    is_simple = list(ksize) == list(strides) == [1, height, width, 1] and options.get("data_format") == b"NHWC"
    if is_simple and inputs.dtype == tf.float32 and _is_large(inputs) and height * width <= MAX_WINDOW:
        fits = inputs.shape[1] % height == inputs.shape[2] % width == 0
        if padding == b"VALID" or (padding == b"SAME" and fits):
            specs = tf.TensorSpec(inputs.shape), tf.TensorSpec(outputs.shape)
            return _in_few_lengths(_compiled(_to_first_maxima, *specs, height, width), inputs, upstream)
    return fallback(inputs, outputs, upstream, ksize, strides, padding, **options)


def _to_first_maxima(inputs: tf.Tensor, upstream: tf.Tensor, height: int, width: int) -> tf.Tensor:
    """Compares a window's places in the order of TensorFlow's kernel, which decides ties and what a NaN does."""
    _, down, across, channels = upstream.shape
    covered = inputs[:, : down * height, : across * width]
    windows = tf.reshape(covered, [-1, down, height, across, width, channels])
    best, *others = (windows[:, :, y : y + 1, :, x : x + 1] for y, x in itertools.product(range(height), range(width)))
    winner = tf.zeros_like(best, tf.int32)
    for place, values in enumerate(others, 1):
        winner, best = tf.where(best < values, place, winner), tf.where(best < values, values, best)
    places = np.arange(height * width, dtype=np.int32).reshape(height, 1, width, 1)
    upstream = upstream[:, :, None, :, None]
    # That kernel adds each gradient to 0, which turns -0 into 0. XLA would drop such an addition.
    upstream = tf.where(tf.equal(upstream, 0), upstream - tf.stop_gradient(upstream), upstream)
    chosen = tf.where(tf.equal(winner, places), upstream, 0.0)
    edges = [[0, 0], *([0, inputs.shape[axis] - covered.shape[axis]] for axis in (1, 2)), [0, 0]]
    return tf.pad(tf.reshape(chosen, [-1, *covered.shape[1:]]), edges)


def _in_few_lengths(compiled: Any, *operands: tf.Tensor) -> tf.Tensor:
    """Calls a function that treats each row of its first axis apart. The padding depends on the shapes alone."""
    rank, specs = compiled.output_shapes.rank, compiled.inputs
    is_open = [spec.shape.rank == rank and spec.shape[0] is None for spec in specs]
    if compiled.output_shapes[0] is not None or not any(is_open):
        return compiled(*operands)
    lengths, padded = [], list(operands)
    for place in np.flatnonzero(is_open):
        lengths.append(length := tf.shape(operands[place])[:1])
        added = tf.gather(LENGTHS, tf.searchsorted(LENGTHS, length)) - length
        edges = added * np.eye(1, 2 * rank, 1, np.int32).reshape(rank, 2)  # Only the first axis grows, at its end.
        padded[place] = tf.pad(operands[place], edges)
    return compiled(*padded)[: functools.reduce(tf.broadcast_dynamic_shape, lengths)[0]]


@functools.cache
def _compiled(function: Callable[..., tf.Tensor], *arguments: Any) -> Any:
    """Returns a function of the tensors whose specs are among the arguments. Equal calls share what XLA compiles."""
    compiled = tf.function(lambda *arguments: function(*arguments), autograph=False, jit_compile=True)
    with tf.init_scope():
        return compiled.get_concrete_function(*arguments)
