"""Filling TensorFlow's own host memory, whose pool spares large transfers the faulting in of fresh pages."""

from types import SimpleNamespace

import numpy as np
import tensorflow as tf

from virtualflow.backends.tensorflow.step.sums import HOST, constant

_ROW_BYTES = 1 << 20


def unfilled(shape: tuple[int, ...], dtype: tf.DType) -> tuple[tf.Tensor, np.ndarray]:
    """A tensor, and its bytes as an array that can be written and keeps it alive."""
    with tf.device(HOST):
        tensor = tf.raw_ops.Empty(shape=constant(*shape, dtype=tf.int32), dtype=dtype)
    values = np.asarray(tensor)
    layout = {"version": 3, "typestr": "|u1", "shape": (values.nbytes,), "data": (values.ctypes.data, False)}
    return tensor, np.asarray(SimpleNamespace(__array_interface__=layout, owner=values))


def buffer(size: int) -> memoryview:
    if size < _ROW_BYTES:
        return memoryview(bytearray(size))
    return unfilled((-(-size // _ROW_BYTES), _ROW_BYTES), tf.uint8)[1].data[:size]


def as_tensor(array: np.ndarray) -> tf.Tensor:
    """`tf.constant` would copy a large array twice, once into fresh pages."""
    if array.nbytes < _ROW_BYTES:
        return tf.constant(array)
    tensor, data = unfilled(array.shape, tf.as_dtype(array.dtype))
    data[:] = array.reshape(-1).view(np.uint8)
    return tensor
