"""A worker's TensorFlow devices, as the core's `Devices`."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from virtualflow.backends.tensorflow.step.mirrors import DeviceMirror, brought_to, current_mirror, use_mirror
from virtualflow.backends.tensorflow.step.sums import Sums, address_of, constant
from virtualflow.core import processor

_FIRST_GPU = "/device:GPU:0"


def names() -> list[str]:
    """Returns the names of this worker's GPUs, or else of its CPU devices."""
    kind = "GPU" if tf.config.get_visible_devices("GPU") else "CPU"
    return [f"/device:{kind}:{index}" for index in range(len(tf.config.list_logical_devices(kind)))]


def gpu_models() -> Counter[str]:
    """Returns how many GPUs of each model are visible."""
    return Counter(map(_model_of, tf.config.get_visible_devices("GPU")))


def ordinal_of(gpu: tf.config.PhysicalDevice) -> int:
    """Returns the number by which CUDA's driver knows a GPU."""
    return int(gpu.name.rpartition(":")[2])


class TensorFlowCuda:
    """Implements `Cuda`."""

    nvlink_advice = "GPUs within one worker do use it, so give the job fewer workers with several GPUs each."

    def make_room(self) -> None:
        """Does nothing. TensorFlow's pool never shrinks, so `memory_pools` keeps the room out of it."""

    def ordinal(self, device: int) -> int:
        visible = tf.config.get_visible_devices("GPU")
        logical = [gpu for gpu in visible for _ in tf.config.get_logical_device_configuration(gpu) or [None]]
        return ordinal_of(logical[device])

    def empty(self, length: int, dtype: np.dtype[Any]) -> tf.Tensor:
        with tf.device(_FIRST_GPU):
            return tf.raw_ops.Empty(shape=constant(length, dtype=tf.int32), dtype=dtype)

    def pin(self, tensor: tf.Tensor) -> tuple[int, tf.Tensor]:
        with tf.device(_FIRST_GPU):
            here = tensor if tensor.backing_device.endswith(_FIRST_GPU) else tf.identity(tensor)
        return address_of(here), here


class TensorFlowDevices:
    """Implements `Devices`. Each device but the first computes with a mirror of the variables."""

    def __init__(self) -> None:
        self._names = names()
        self.count = len(self._names)
        self.cuda = TensorFlowCuda() if self._names[0] == _FIRST_GPU else None
        self.threads = 1 if self.cuda else processor.cores()
        self.description = ", ".join(f"{count} x {model}" for model, count in gpu_models().items()) or "CPU"

    @contextlib.contextmanager
    def using(self, device: int) -> Iterator[None]:
        before = current_mirror()
        use_mirror(DeviceMirror(self._names[device]) if device else None)
        try:
            with tf.device(self._names[device]):
                yield
        finally:
            use_mirror(before)

    def bring_home(self, summands: Sums) -> Sums:
        # A gradient hook runs on a thread of TensorFlow's own, which has no mirror.
        return brought_to(self._names[0], summands) if current_mirror() else summands

    def synchronize(self) -> None:
        if self.cuda:
            with tf.device(_FIRST_GPU):  # Every other device's results pass through it.
                tf.raw_ops.SyncDevice()


@functools.cache
def _model_of(gpu: tf.config.PhysicalDevice) -> str:
    return str(tf.config.experimental.get_device_details(gpu).get("device_name", "GPU"))
