"""A model that selects rows by their values, of which some virtual nodes have none."""

import os
import sys

import pytest

from testbed import processes

SCRIPT = """
import sys
import keras, numpy as np, tensorflow as tf
from keras import layers
import virtualflow as vf
from virtualflow.backends.tensorflow.internals.tf_ops import uses_onednn

vf.init(xla=sys.argv[1] == "xla")
assert uses_onednn()

class Mixture(layers.Layer):
    def __init__(self):
        super().__init__()
        image = [layers.Conv2D(3, 3, padding="same", activation="relu"), layers.MaxPooling2D()]
        image += [layers.Conv2DTranspose(4, 2), layers.DepthwiseConv2D(2, depth_multiplier=2)]
        volume = [layers.Reshape((4, 4, 2, 1)), layers.Conv3D(3, 2), layers.Conv3DTranspose(2, 2), layers.MaxPool3D()]
        line = [layers.Reshape((16, 2)), layers.Conv1D(3, 2, dilation_rate=2), layers.MaxPooling1D()]
        stacks = [[keras.Input((4, 4, 2)), *each, layers.Flatten(), layers.Dense(1)] for each in (image, volume, line)]
        self.experts = list(map(keras.Sequential, stacks))

    def call(self, x, choice):
        result = tf.zeros_like(choice)
        for number, expert in enumerate(self.experts):
            chosen = choice[:, 0] == number
            result = tf.tensor_scatter_nd_add(result, tf.where(chosen), expert(tf.boolean_mask(x, chosen)))
        return result

random = np.random.default_rng(0)
x = [random.normal(size=(32, 4, 4, 1)).astype("float32"), random.integers(0, 3, (32, 1)).astype("float32")]
y = random.normal(size=(32, 1))
assert all({0, 1} <= set((x[1] == number).reshape(16, 2).sum(1)) for number in range(3))

def trained(fit, **options):
    keras.utils.set_random_seed(0)
    inputs = [keras.Input(each.shape[1:]) for each in x]
    model = keras.Model(inputs, Mixture()(layers.Conv2D(2, 1)(inputs[0]), inputs[1]))
    model.compile("sgd", "mse", jit_compile=False)
    fit(model, x, y, batch_size=32, epochs=2, shuffle=False, verbose=0, **options)
    return np.concatenate([each.ravel() for each in model.get_weights()])

np.testing.assert_allclose(trained(vf.fit, virtual_nodes=16), trained(keras.Model.fit), rtol=1e-4, atol=1e-5)
"""


@pytest.mark.parametrize("compiler", ["plain", pytest.param("xla", marks=pytest.mark.slow)])
def test_it_trains_as_under_keras_with_onednns_kernels(tmp_path, compiler):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    done = processes.run([sys.executable, script, compiler], env=os.environ | {"TF_ENABLE_ONEDNN_OPTS": "1"})
    assert done.returncode == 0, done.stderr
    assert "cannot be divided" not in done.stderr
