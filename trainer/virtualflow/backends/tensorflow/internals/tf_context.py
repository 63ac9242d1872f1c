"""The settings of TensorFlow's eager context."""

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import config


def set_determinism(on: bool) -> None:
    """Turns deterministic kernels on or off. Only turning them on is public. Assumes that both work at any time."""
    if on:
        tf.config.experimental.enable_op_determinism()
    else:
        config.disable_op_determinism()


def function_config() -> bytes:
    """Returns the settings with which TensorFlow would run a function, such as soft placement and graph rewrites."""
    return bytes(context.context().function_call_options.config_proto_serialized)
