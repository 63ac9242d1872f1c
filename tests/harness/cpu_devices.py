"""Starts TensorFlow in the tests' own process, with the CPU split into three devices.

That is possible only before its first operation, which importing a test module may run. So this is a plugin.
"""

from functools import cache

import pytest

from tests.harness.manual import ROOT

WITHOUT_TENSORFLOW = ["api", "api_server", "chart", "cluster", "operator", "simulation"]


@pytest.hookimpl(tryfirst=True)
def pytest_make_collect_report(collector):
    """Neither xdist's controller, which collects nothing, nor a run of the folders above pays for TensorFlow."""
    is_spared = any(collector.path.is_relative_to(ROOT / "tests" / name) for name in WITHOUT_TENSORFLOW)
    if isinstance(collector, pytest.Module) and not is_spared:
        start_tensorflow()


@cache
def start_tensorflow():
    """Returns the function that names all three devices."""
    import tensorflow as tf

    import virtualflow as vf
    from virtualflow.backends.tensorflow import devices

    [cpu] = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 3)
    all_devices = devices.names
    devices.names = lambda: all_devices()[:1]
    vf.init()
    return all_devices


@pytest.fixture
def devices(monkeypatch):
    """Only a test that asks for them gets the further devices."""
    import virtualflow as vf

    def use(count):
        monkeypatch.setattr("virtualflow.backends.tensorflow.devices.names", lambda: start_tensorflow()()[:count])
        vf.init()

    return use
