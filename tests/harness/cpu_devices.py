"""Starts TensorFlow in the tests' own process, with the CPU split into three devices.

That is possible only before its first operation, which importing any test module may run. So this is a plugin.
"""

import pytest
import tensorflow as tf

import virtualflow as vf
from virtualflow.backends.tensorflow import devices as tensorflow_devices

[_cpu] = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(_cpu, [tf.config.LogicalDeviceConfiguration()] * 3)
_all_devices = tensorflow_devices.names
tensorflow_devices.names = lambda: _all_devices()[:1]
vf.init()


@pytest.fixture
def devices(monkeypatch):
    """Only a test that asks for them gets the further devices."""

    def use(count):
        monkeypatch.setattr(tensorflow_devices, "names", lambda: _all_devices()[:count])
        vf.init()

    return use
