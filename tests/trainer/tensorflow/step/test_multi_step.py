"""Many steps in one call give what single steps give."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import virtualflow as vf
from tests.trainer.tensorflow.keras.parity import assert_like_keras
from virtualflow.backends.tensorflow.keras.tasks import step_loop
from virtualflow.backends.tensorflow.step.multi_step import MultiStep

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(203, 6, 4)).astype("float32"), RANDOM.integers(0, 3, 203)
WATCHING = keras.callbacks.LambdaCallback(on_batch_end=lambda batch, logs: None)


@pytest.fixture(autouse=True)
def executions(monkeypatch):
    """Lists the steps in each execution of many, or None where one was declined. No machine is too slow here."""
    monkeypatch.setattr(step_loop, "QUICK_SECONDS", 60)
    monkeypatch.setattr(step_loop, "QUICK_STEPS_FIRST", 2)
    lengths, call = [], MultiStep.__call__

    def noting(self, *arguments):
        results = call(self, *arguments)
        lengths.append(results and len(results[0]))
        return results

    monkeypatch.setattr(MultiStep, "__call__", noting)
    return lengths


def make(*hidden, optimizer="sgd"):
    model = keras.Sequential([keras.Input((6, 4)), *hidden, layers.Flatten(), layers.Dense(3, activation="softmax")])
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


@pytest.mark.slow
@pytest.mark.parametrize(("xla", "virtual_nodes", "limit"), [(None, 3, None), (True, 1, 17)])
def test_many_steps_in_one_execution_give_the_bits_of_single_steps(executions, xla, virtual_nodes, limit):
    def trained(*callbacks):
        vf.init(xla=xla)
        hidden = layers.Conv1D(8, 3, activation="relu"), layers.BatchNormalization(), layers.Dropout(0.3)
        model = make(*hidden, optimizer=keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.01, 99)))
        settings = {"steps_per_epoch": limit, "virtual_nodes": virtual_nodes, "callbacks": callbacks, "verbose": 0}
        settings["whole_batch_loss"] = False  # Nodes that exchange their statistics run their steps one by one.
        histories = [vf.fit(model, X, Y, batch_size=size, epochs=2, **settings).history for size in (5, 4)]
        return vf.digest(model), histories

    one_by_one = trained(WATCHING)
    assert not executions
    assert trained() == one_by_one
    assert None not in executions and sum(executions) > 40


@pytest.mark.slow
def test_many_steps_in_one_execution_train_as_keras_does(executions):
    assert_like_keras(lambda: make(layers.Dense(5, activation="tanh")), X, Y, batch_size=8, virtual_nodes=2)
    assert sum(executions) > 15


def test_an_error_within_an_execution_is_raised_at_its_own_step(executions):
    model, labels = make(), np.where(np.arange(len(Y)) == 4 * 6, 7, Y)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"= 7 is not in|label value of 7"):
        vf.fit(model, X, labels, batch_size=4, shuffle=False, virtual_nodes=1, verbose=0)
    assert executions == [None] and model.optimizer.iterations == 6


def test_a_loop_that_gives_other_bits_is_not_used(executions, monkeypatch):
    steps = MultiStep._steps
    monkeypatch.setattr(
        MultiStep,
        "_steps",
        lambda self, step_statistics, place, x, y: steps(self, step_statistics, place, x * 1.0001, y),
    )
    vf.fit(model := make(), X, Y, batch_size=4, virtual_nodes=1, verbose=0)
    assert executions == [None] and model.optimizer.iterations == 51
