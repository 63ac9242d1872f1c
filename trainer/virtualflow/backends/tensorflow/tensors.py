"""TensorFlow's tensor operations, as the core's `Tensors`. It calls raw operations, since they cost the least."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

import numpy as np
import tensorflow as tf

from virtualflow.backends.tensorflow.step.sums import HOST, constant, joined, merged

_LARGE_BYTES = 1 << 20


class TensorFlowTensors:
    """Implements `Tensors`."""

    def add(self, left: tf.Tensor, right: tf.Tensor, spare: tf.Tensor | None = None) -> tf.Tensor:
        with _beside(left):  # NumPy's addition would treat denormal numbers differently.
            return tf.raw_ops.AddV2(x=left, y=right)

    def merge_rows(self, indexes: tf.Tensor, values: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        with _beside(values):
            return merged(indexes, values)

    def join(self, pieces: Sequence[tf.Tensor]) -> tf.Tensor:
        if len(pieces) == 1:
            return pieces[0]
        with _beside(pieces[0]) if pieces[0].backing_device == pieces[-1].backing_device else nullcontext():
            return joined(pieces)

    def split(self, vector: tf.Tensor, lengths: Sequence[int]) -> list[tf.Tensor]:
        if len(lengths) == 1:
            return [vector]
        return list(tf.raw_ops.SplitV(value=vector, size_splits=constant(*lengths), axis=0, num_split=len(lengths)))

    def cut(self, tensor: tf.Tensor, start: int, count: int) -> tf.Tensor:
        length, *rest = tensor.shape.as_list()
        if count == length:
            return tensor
        with _beside(tensor):  # Unlike indexing this is quick, and it copies nothing if both ends are aligned.
            return tf.raw_ops.Slice(input=tensor, begin=constant(start, *[0] * len(rest)), size=constant(count, *rest))

    def reshape(self, tensor: tf.Tensor, shape: Sequence[int]) -> tf.Tensor:
        return tf.reshape(tensor, shape)

    def is_finite(self, vector: tf.Tensor) -> bool:
        return bool(np.isfinite(tf.raw_ops.Sum(input=vector, axis=constant(0))))

    def dtype(self, tensor: tf.Tensor) -> np.dtype[Any]:
        return np.dtype(tensor.dtype.as_numpy_dtype)

    def to_host(self, tensor: tf.Tensor) -> np.ndarray:
        return np.asarray(tensor)

    def from_host(self, array: np.ndarray) -> tf.Tensor:
        if array.nbytes < _LARGE_BYTES:
            return tf.constant(array)
        # `tf.constant` would copy a large array twice, once into fresh pages.
        tensor, data = self.empty_on_host(array.shape, array.dtype)
        data[:] = array.reshape(-1).view(np.uint8)
        return tensor

    def view(self, array: np.ndarray) -> tf.Tensor:
        return tf.experimental.dlpack.from_dlpack(array.__dlpack__())

    def empty_on_host(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[tf.Tensor, np.ndarray]:
        with tf.device(HOST):
            tensor = tf.raw_ops.Empty(shape=constant(*shape, dtype=tf.int32), dtype=dtype)
        values = np.asarray(tensor)  # It shares the tensor's memory, but is read-only.
        layout = {"version": 3, "typestr": "|u1", "shape": (values.nbytes,), "data": (values.ctypes.data, False)}
        return tensor, np.asarray(SimpleNamespace(__array_interface__=layout, owner=values))


def _beside(tensor: tf.Tensor) -> AbstractContextManager[Any]:
    """Keeps what is computed from a tensor on its device. TensorFlow would move it to the first."""
    device = tensor.backing_device
    return nullcontext() if device.endswith(":0") else tf.device(device)
