"""The settings of TensorFlow's eager context."""

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import config


def set_determinism(on: bool) -> None:
    """Only turning it on is public. Assumes that it can be turned off again at any time."""
    if on:
        tf.config.experimental.enable_op_determinism()
    else:
        config.disable_op_determinism()


def function_config() -> bytes:
    """The settings with which TensorFlow would run a function, such as soft placement and the graph optimisers."""
    return bytes(context.context().function_call_options.config_proto_serialized)
