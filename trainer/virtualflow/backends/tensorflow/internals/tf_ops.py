"""Operations that TensorFlow does not export, and replacing some of its own during a trace."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.ops import gen_math_ops, gen_nn_ops, nn_ops
from tensorflow.python.util import _pywrap_util_port

from virtualflow.backends.tensorflow.internals.patching import replaced

_max_pool_grad = gen_nn_ops.max_pool_grad
_mat_mul = gen_math_ops.mat_mul
_batch_mat_mul = gen_math_ops.batch_mat_mul_v2


def optimization_barrier(tensor: tf.Tensor) -> tf.Tensor:
    """Returns the same value, which XLA finishes before it starts on anything that uses it. It works only under XLA."""
    [result] = xla.optimization_barrier(tensor)
    return result


def rows_at(tensor: tf.Tensor, start: tf.Tensor | int, count: int) -> tf.Tensor:
    """Returns `tensor[start : start + count]`, where `start` need not be a constant. It works only under XLA."""
    rest = tensor.shape.as_list()[1:]
    return xla.dynamic_slice(tensor, [start, *[0] * len(rest)], [count, *rest])


def with_rows_at(tensor: tf.Tensor, start: tf.Tensor | int, rows: tf.Tensor) -> tf.Tensor:
    """Returns the tensor with other rows from `start` on. It works only under XLA, which writes them in place."""
    return xla.dynamic_update_slice(tensor, rows, [start, *[0] * (tensor.shape.rank - 1)])


def sparse_cross_entropy_replaced(function: Callable[..., tf.Tensor]) -> AbstractContextManager[None]:
    """For all threads, computes sparse softmax cross-entropy as `function(logits, labels, name)`.

    Assumes that TensorFlow and Keras reshape the logits to a matrix, and then look this name up.
    """
    return replaced(nn_ops, "_sparse_softmax_cross_entropy_with_rank_2_logits", function)


def max_pool_gradient_wrapped(wrapper: Callable[..., tf.Tensor]) -> AbstractContextManager[None]:
    """For all threads, runs `wrapper(max_pool_grad, inputs, outputs, upstream, ksize, strides, padding, **options)`.

    Assumes that the gradient of `MaxPool` looks the operation up by name, and passes its string attributes as bytes.
    """
    return replaced(gen_nn_ops, "max_pool_grad", partial(wrapper, _max_pool_grad))


def matrix_product_wrapped(wrapper: Callable[..., tf.Tensor]) -> AbstractContextManager[None]:
    """For all threads, runs `wrapper(mat_mul, a, b, **options)`.

    Assumes that the gradient of `MatMul` looks the operation up by name, and passes `grad_a=True` for that of `a`.
    """
    return replaced(gen_math_ops, "mat_mul", partial(wrapper, _mat_mul))


def batched_product_wrapped(wrapper: Callable[..., tf.Tensor]) -> AbstractContextManager[None]:
    """For all threads, runs `wrapper(batch_mat_mul, x, y, **options)`.

    Assumes that `tf.matmul` looks the operation up by name, with `adj_x`, `adj_y`, `grad_x` and `grad_y` as options.
    """
    return replaced(gen_math_ops, "batch_mat_mul_v2", partial(wrapper, _batch_mat_mul))


def uses_onednn() -> bool:
    """Returns whether TensorFlow uses oneDNN, as it does by default on processors with AVX-512's newer extensions."""
    return bool(_pywrap_util_port.IsMklEnabled())
