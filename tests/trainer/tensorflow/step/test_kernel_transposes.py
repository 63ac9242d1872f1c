"""A worker's virtual nodes share the transposes of large kernels, which must follow the weights and change no bit."""

import os
import subprocess
import sys
from unittest import mock

import keras
import numpy as np
import pytest
from keras import layers

import virtualflow as vf
from tests.harness.manual import ROOT
from tests.trainer.tensorflow.keras.parity import VALUES, X, assert_like_keras, regressor, step_of
from virtualflow.backends.tensorflow.step.functions import cpu_substitutes, substitutes
from virtualflow.backends.tensorflow.step.functions.function import Function
from virtualflow.backends.tensorflow.step.functions.graphs import ancestors
from virtualflow.backends.tensorflow.step.sums import address_of


@pytest.fixture(autouse=True)
def substitutes_on_any_processor(monkeypatch):
    monkeypatch.setattr(substitutes, "uses_onednn", lambda: False)


def wide():
    return regressor(layers.Dense(1100, "tanh"), layers.Dense(1000, "tanh"), layers.Dense(100, "tanh"))


class Halving(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        kernel = self.model.layers[2].kernel
        kernel.assign(kernel / 2)


def test_a_step_transposes_a_kernel_once_and_sees_what_a_callback_has_changed(monkeypatch):
    vf.init()
    model, _ = assert_like_keras(wide, X, VALUES, callbacks=lambda: [Halving()], epochs=1)
    node = step_of(model).phases[0].nodes.function._general
    assert not any(map(cpu_substitutes.is_transposition, ancestors(node._function.traced.outputs)))

    made, make = [], node.transposes.values
    assert isinstance(make, Function)
    monkeypatch.setattr(node.transposes, "values", lambda: made.append(make()) or made[-1])
    kernel = model.layers[2].kernel.numpy()
    vf.fit(model, X[:32], VALUES[:32], batch_size=16, virtual_nodes=6, verbose=0)
    assert len(made) == 2 and np.array_equal(made[0], [kernel.T])


@pytest.mark.slow
def test_the_bits_are_those_of_tensorflows_own_product():
    """oneDNN's products are other ones, and no substitute is used beside them. Only a new process can turn it off."""
    changes = ["none", "lora", "frozen", "twice"]
    command = [sys.executable, "-m", "tests.trainer.tensorflow.step.test_kernel_transposes", *changes]
    env = os.environ | {"TF_ENABLE_ONEDNN_OPTS": "0"}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout.split()) == (0, changes), done.stderr


def compare_bits(change):
    def train():
        vf.init()
        square = layers.Dense(1024, "tanh")
        model = regressor(layers.Dense(1024), square, layers.Dense(300), layers.Dense(1024), *[square] * is_twice)
        if change == "lora":
            square.enable_lora(2)
        square.trainable = change != "frozen"
        model.compile("adam", "mse")
        vf.fit(model, X[:32], VALUES[:32], batch_size=16, virtual_nodes=3, verbose=0)
        transposes = step_of(model).phases[0].nodes.function._general.transposes
        assert len(set(map(address_of, transposes.values()))) <= 1  # A kernel that is used twice has one copy.
        return vf.digest(model), len(transposes.tensors)

    is_twice = change == "twice"
    digest, shared = train()
    with mock.patch.object(cpu_substitutes, "LARGE_MATRIX", 10**9):
        assert shared == {"lora": 0, "twice": 2}.get(change, 1) and train() == (digest, 0)
    print(change)


if __name__ == "__main__":
    for each in sys.argv[1:]:
        compare_bits(each)
