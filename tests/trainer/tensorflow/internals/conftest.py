import keras
import numpy as np
import pytest


@pytest.fixture
def model():
    """Compiled, with one metric. It has not been called on data."""
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2, name="dense")], name="model")
    model.compile(keras.optimizers.SGD(0.5, momentum=0.5), "mse", metrics=["mae"])
    return model


@pytest.fixture
def rows():
    """Inputs and targets for `model`."""
    return np.arange(12, dtype=np.float32).reshape(4, 3) / 12, np.ones([4, 2], np.float32)
