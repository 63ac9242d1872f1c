"""Keeping part of each GPU's memory out of TensorFlow's pool."""

import os

import tensorflow as tf

RESERVE_VARIABLE = "TF_DEVICE_MIN_SYS_MEMORY_IN_MB"
RESERVE_MEGABYTES = 2560
"""TensorFlow leaves up to 1.8 GB for kernels and libraries. NCCL allocates beside them, whenever a group forms."""


def leave_room_for_nccl() -> None:
    """Must run before TensorFlow's first operation. Memory growth would not do: the pool may be full by then."""
    gpus = tf.config.get_visible_devices("GPU")
    if gpus and not is_mig(gpus[0]):
        os.environ.setdefault(RESERVE_VARIABLE, str(RESERVE_MEGABYTES))


def is_mig(gpu: tf.config.PhysicalDevice) -> bool:
    """NCCL does not work between such slices of a GPU."""
    return "MIG" in tf.config.experimental.get_device_details(gpu).get("device_name", "")
