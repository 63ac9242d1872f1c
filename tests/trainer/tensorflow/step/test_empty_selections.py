"""A model that selects rows by their values, of which some virtual nodes have none."""

import os
import sys

from testbed import processes

SCRIPT = """
import keras, numpy as np, tensorflow as tf
import virtualflow as vf
from virtualflow.backends.tensorflow.internals.tf_ops import uses_onednn

vf.init()
assert uses_onednn()

class Expert(keras.layers.Layer):
    def __init__(self):
        super().__init__()
        self.conv = keras.layers.Conv2D(2, 3, padding="same", activation="relu")

    def build(self, shape):
        self.conv.build(shape)

    def call(self, x, picked):
        chosen = self.conv(tf.boolean_mask(x, picked[:, 0] > 1))
        pooled = tf.nn.max_pool2d(chosen, 2, 2, "VALID"), tf.nn.max_pool3d(chosen[..., None], 2, 2, "VALID")
        self.add_loss(sum(tf.reduce_sum(each**2) for each in pooled) / 100)
        return x

random = np.random.default_rng(0)
x, y = [random.normal(size=(32, *shape)).astype("float32") for shape in [(4, 4, 1), (1,)]], random.normal(size=(32, 1))
assert {0, 1} <= set((x[1] > 1).reshape(16, 2).sum(1))

def trained(fit):
    keras.utils.set_random_seed(0)
    inputs = [keras.Input(each.shape[1:]) for each in x]
    features = Expert()(keras.layers.Conv2D(2, 1)(inputs[0]), inputs[1])
    model = keras.Model(inputs, keras.layers.Dense(1)(keras.layers.Flatten()(features)))
    model.compile("sgd", "mse")
    fit(model, x, y, batch_size=32, epochs=2, shuffle=False, verbose=0)
    return np.concatenate([each.ravel() for each in model.get_weights()])

ours = trained(lambda *arguments, **options: vf.fit(*arguments, **options, virtual_nodes=16))
np.testing.assert_allclose(ours, trained(keras.Model.fit), rtol=1e-4, atol=1e-6)
"""


def test_it_trains_as_under_keras_with_onednns_kernels(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    done = processes.run([sys.executable, script], env=os.environ | {"TF_ENABLE_ONEDNN_OPTS": "1"})
    assert done.returncode == 0, done.stderr
    assert "cannot be divided" not in done.stderr
