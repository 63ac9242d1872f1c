import pytest
import tensorflow as tf

from virtualflow.backends.tensorflow.internals import tf_context


def test_determinism_can_be_turned_off_and_on_again():
    tf.random.set_seed(None)  # Determinism refuses a draw without a seed, which shows whether it is on.
    try:
        tf_context.set_determinism(False)
        tf.random.uniform([])
    finally:
        tf_context.set_determinism(True)
    with pytest.raises(RuntimeError, match="determinism is enabled"):
        tf.random.uniform([])
    tf.random.set_seed(0)


def test_the_config_of_functions_follows_the_contexts_settings():
    before = tf.config.get_soft_device_placement()
    try:
        for soft in (False, True):
            tf.config.set_soft_device_placement(soft)
            assert tf.compat.v1.ConfigProto.FromString(tf_context.function_config()).allow_soft_placement == soft
    finally:
        tf.config.set_soft_device_placement(before)
