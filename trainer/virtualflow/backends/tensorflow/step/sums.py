"""The TensorFlow types of what virtual nodes add up, and small operations on them that cost little."""

import ctypes
import functools
from collections.abc import Sequence

import tensorflow as tf

from virtualflow.core.summands import Rows

HOST = "/device:CPU:0"

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


Sums = list[tf.Tensor | Rows]
"""A virtual node's vectors and `Rows`, or their sums, laid out as `core.summands` says."""


def merged(indexes: tf.Tensor, values: tf.Tensor) -> Rows:
    """Adds up the values that have the same index."""
    distinct, places = tf.raw_ops.Unique(x=indexes)
    count = tf.raw_ops.Size(input=distinct)
    return Rows(distinct, tf.raw_ops.UnsortedSegmentSum(data=values, segment_ids=places, num_segments=count))


def joined(pieces: Sequence[tf.Tensor], axis: int = 0) -> tf.Tensor:
    """Concatenates tensors, and returns a single one as it is."""
    return tf.raw_ops.ConcatV2(values=list(pieces), axis=axis) if len(pieces) > 1 else pieces[0]


def address_of(tensor: tf.Tensor) -> int:
    """Returns where a tensor's elements lie. TensorFlow first waits for its kernels, so any stream may use them."""
    capsule = tf.experimental.dlpack.to_dlpack(tensor)
    # A DLTensor starts with its data pointer, to which TensorFlow gives no offset.
    return ctypes.c_void_p.from_address(_capsule_pointer(capsule, b"dltensor")).value or 0


@functools.lru_cache(4096)
def constant(*numbers: int, dtype: tf.DType = tf.int64) -> tf.Tensor:
    """Returns a cached vector of numbers. Given a list in its place, an operation takes several times as long."""
    with tf.device(HOST):
        return tf.constant(numbers, dtype)
