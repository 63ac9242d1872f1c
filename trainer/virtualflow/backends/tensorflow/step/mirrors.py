"""Mirroring variables from a worker's first device to its others, and bringing their results back.

TensorFlow makes the host wait for a GPU before each tensor that it copies eagerly, but not for those that a traced
function copies. So all copies between devices are traced.
"""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from virtualflow.backends.tensorflow.step.sums import Sums
from virtualflow.core.internals.attributes import attached_or_set

_thread = threading.local()


class DeviceMirror:
    """Copies of variables on a further device, for one run of nodes. Each is refreshed at the run's first read."""

    def __init__(self, device: str) -> None:
        self.device = device
        self._fresh: set[int] = set()

    def refresh(self, copies: "Copies") -> None:
        if not self._fresh.issuperset(copies.originals):
            self._fresh.update(copies.originals)
            copies.refresh()


class Copies:
    """The variables and tensors that one traced function captures, copied to a further device."""

    def __init__(self, captures: Sequence[tf.Tensor], variables: Sequence[tf.Variable], device: str) -> None:
        pairs = [(variable, _copy_of(variable, device)) for variable in variables]
        handles = {id(variable.handle): copy.handle for variable, copy in pairs}
        self.originals = [id(variable) for variable in variables]
        self.captures = [
            handles.get(id(capture), capture) if capture.dtype == tf.resource else tf.identity(capture)
            for capture in captures
        ]

        def refresh() -> None:
            for variable, copy in pairs:
                with tf.device(variable.device):
                    value = variable.read_value()
                with tf.device(device):
                    copy.assign(value, read_value=False)

        self.refresh = tf.function(refresh, autograph=False).get_concrete_function()


def _copy_of(variable: tf.Variable, device: str) -> tf.Variable:
    copies = attached_or_set(variable, "device_copies", {})
    if device not in copies:
        with tf.device(device):
            copies[device] = tf.Variable(tf.zeros(variable.shape, variable.dtype), trainable=False)
    return copies[device]


def current_mirror() -> DeviceMirror | None:
    """Returns this thread's mirror, or None on the first device, where the variables themselves live."""
    return getattr(_thread, "mirror", None)


def use_mirror(mirror: DeviceMirror | None) -> None:
    """Makes this thread's traced functions read the mirror's copies, or with None the variables themselves."""
    _thread.mirror = mirror


def brought_to(device: str, sums: Sums) -> Sums:
    """Copies sums to a device without making the host wait."""
    flat = tf.nest.flatten(sums)
    kinds = tuple((tensor.dtype, tensor.shape.rank) for tensor in flat)
    moved: Sums = tf.nest.pack_sequence_as(sums, _mover(device, kinds)(*flat))
    return moved


@functools.cache
def _mover(device: str, kinds: tuple[tuple[tf.DType, int], ...]) -> Any:
    def move(*tensors: tf.Tensor) -> list[tf.Tensor]:
        with tf.device(device):
            return [tf.identity(tensor) for tensor in tensors]

    specs = [tf.TensorSpec([None] * rank, dtype) for dtype, rank in kinds]
    return tf.function(move, autograph=False).get_concrete_function(*specs)
