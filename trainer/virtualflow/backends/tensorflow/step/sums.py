"""What virtual nodes add up, and the one addition that every level of the tree uses."""

import ctypes
import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import tensorflow as tf

HOST = "/device:CPU:0"

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Rows(NamedTuple):
    """The rows of a large table that are not zero, each once, such as an embedding's gradient."""

    indexes: tf.Tensor
    values: tf.Tensor


class RepeatedRows(Rows):
    """`Rows` that may come more than once, in the order of the virtual nodes. They are added up at the update.

    Only a kernel can tell how many rows are distinct, and on a GPU the host would wait for it at every addition.
    """


Sums = list[tf.Tensor | Rows]
"""Vectors of float32, float64, int32 or int64, of which the first is float32. After them come any `Rows`."""


def merged(indexes: tf.Tensor, values: tf.Tensor) -> Rows:
    """Adds up the values that have the same index."""
    distinct, places = tf.raw_ops.Unique(x=indexes)
    count = tf.raw_ops.Size(input=distinct)
    return Rows(distinct, tf.raw_ops.UnsortedSegmentSum(data=values, segment_ids=places, num_segments=count))


def beside(value: tf.Tensor | Rows) -> AbstractContextManager[Any]:
    """Keeps what is computed from a value on its device. TensorFlow would move it to the first."""
    device = (value.values if isinstance(value, Rows) else value).backing_device
    return nullcontext() if device.endswith(":0") else tf.device(device)


def add(left: tf.Tensor | Rows, right: tf.Tensor | Rows) -> tf.Tensor | Rows:
    """NumPy's addition would treat denormal numbers differently."""
    with beside(left):
        if isinstance(left, RepeatedRows):
            return RepeatedRows(*map(joined, zip(left, right, strict=True)))
        if isinstance(left, Rows):
            return merged(*map(joined, zip(left, right, strict=True)))
        return tf.raw_ops.AddV2(x=left, y=right)


def joined(pieces: Sequence[tf.Tensor], axis: int = 0) -> tf.Tensor:
    return tf.raw_ops.ConcatV2(values=list(pieces), axis=axis) if len(pieces) > 1 else pieces[0]


def span(tensor: tf.Tensor, start: int, count: int) -> tf.Tensor:
    """A run along the first axis. Unlike indexing it is quick, and it copies nothing if both ends are aligned."""
    shape = tensor.shape.as_list()
    if count == shape[0]:
        return tensor
    return tf.raw_ops.Slice(
        input=tensor, begin=constant(start, *[0] * (len(shape) - 1)), size=constant(count, *shape[1:])
    )


def address_of(tensor: tf.Tensor) -> int:
    """Valid while the tensor lives. TensorFlow first waits for all its kernels, so another stream may then use it."""
    capsule = tf.experimental.dlpack.to_dlpack(tensor)
    # A DLTensor starts with its data pointer, to which TensorFlow gives no offset.
    return ctypes.c_void_p.from_address(_capsule_pointer(capsule, b"dltensor")).value or 0


@functools.lru_cache(4096)
def constant(*numbers: int, dtype: tf.DType = tf.int64) -> tf.Tensor:
    """Given a list in place of this tensor, an operation takes several times as long."""
    with tf.device(HOST):
        return tf.constant(numbers, dtype)
