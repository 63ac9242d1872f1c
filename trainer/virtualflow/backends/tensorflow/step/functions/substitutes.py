"""Substitutes for a few of TensorFlow's operations, which avoid scatters that XLA runs badly, or are quicker."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import tensorflow as tf

from virtualflow.backends.tensorflow.internals.tf_ops import (
    max_pool_gradient_wrapped,
    sparse_cross_entropy_replaced,
    uses_onednn,
)
from virtualflow.backends.tensorflow.step.functions.cpu_substitutes import MAX_WINDOW, quicker_on_cpu
from virtualflow.backends.tensorflow.step.functions.xla import Compiler


@contextmanager
def substituted(compiler: Compiler) -> Iterator[None]:
    """Surrounds a trace, and puts the substitutes in place. TensorFlow uses those scatters only under determinism."""
    with ExitStack() as stack:
        if compiler.exact and compiler.fixes_shapes:
            stack.enter_context(sparse_cross_entropy_replaced(_sparse_cross_entropy))
        if compiler.exact and compiler.xla:  # Without XLA, cuDNN's gradient is deterministic.
            stack.enter_context(max_pool_gradient_wrapped(_max_pool_gradient))
        if not (compiler.fixes_shapes or uses_onednn() or tf.config.get_visible_devices("GPU")):
            stack.enter_context(quicker_on_cpu())
        yield


def _sparse_cross_entropy(logits: tf.Tensor, labels: tf.Tensor, name: str | None) -> tf.Tensor:
    """A label that is no class gives a loss of NaN, as TensorFlow's does on a GPU."""
    chosen = tf.equal(tf.range(tf.shape(logits, labels.dtype)[1], dtype=labels.dtype), labels[:, None])
    losses = -tf.reduce_sum(tf.where(chosen, tf.nn.log_softmax(logits), tf.zeros([], logits.dtype)), 1)
    poison = tf.where(tf.reduce_any(chosen, 1), tf.ones([], logits.dtype), tf.constant(float("nan"), logits.dtype))
    return losses * poison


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
    """Gives each window's gradient to the first of its places that holds the maximum, as TensorFlow does."""
    axes = (2, 3) if options.get("data_format") == b"NCHW" else (1, 2)
    window = [ksize[axis] for axis in axes]
    simple = padding in (b"SAME", b"VALID") and all(ksize[a] == strides[a] == 1 for a in range(4) if a not in axes)
    if not (simple and inputs.shape[1:].is_fully_defined() and window[0] * window[1] <= MAX_WINDOW):
        return fallback(inputs, outputs, upstream, ksize, strides, padding, **options)

    # The padding leaves room for whole strides after every place, so that all places are cut and put back alike.
    room, inside = [[0, 0]] * 4, [slice(None)] * 4
    for axis in axes:
        size, count = inputs.shape[axis], outputs.shape[axis]
        before = max((count - 1) * strides[axis] + ksize[axis] - size, 0) // 2 if padding == b"SAME" else 0
        room[axis] = [before, max(count * strides[axis] + ksize[axis] - 1 - size - before, 0)]
        inside[axis] = slice(before, before + size)
    padded = tf.pad(inputs, room, constant_values=float("nan"))  # NaN equals no maximum.

    parts, unclaimed = [], tf.constant(True)
    for place in itertools.product(*map(range, window)):
        cut, back = [slice(None)] * 4, [[0, 0]] * 4
        for axis, start in zip(axes, place, strict=True):
            stop = start + outputs.shape[axis] * strides[axis]
            cut[axis], back[axis] = slice(start, stop, strides[axis]), [start, padded.shape[axis] - stop]
        wins = unclaimed & tf.equal(padded[tuple(cut)], outputs)
        unclaimed &= ~wins
        part = tf.where(wins, upstream, tf.zeros([], upstream.dtype))
        for axis in axes:
            part = _spaced(part, axis, strides[axis])
        parts.append(tf.pad(part, back))
    return tf.add_n(parts)[tuple(inside)]


def _spaced(tensor: tf.Tensor, axis: int, stride: int) -> tf.Tensor:
    """Puts `stride - 1` zeros after each element along an axis."""
    gaps = [[0, (stride - 1) * (index == axis + 1)] for index in range(5)]
    shape = [-1, *tensor.shape[1:]]
    shape[axis] *= stride
    return tf.reshape(tf.pad(tf.expand_dims(tensor, axis + 1), gaps), shape)
