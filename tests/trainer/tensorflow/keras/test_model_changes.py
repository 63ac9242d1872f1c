"""Callbacks that unfreeze layers or compile again train as in Keras, and a newcomer does not miss what they did."""

import keras
import pytest
from keras import layers

import virtualflow as vf
from tests.harness.sampling import quick_cases
from tests.trainer.tensorflow.keras.one_process_faults import Relay
from tests.trainer.tensorflow.keras.parity import VALUES, X, assert_like_keras
from tests.trainer.tensorflow.keras.reruns import LoneWorker, run

FIT = {"batch_size": 16, "virtual_nodes": 2, "verbose": 0}


def quartic(y, predicted):
    return (y - predicted) ** 4


class Scaled(keras.losses.Loss):
    def call(self, y, predicted):
        return 3 * (y - predicted) ** 2


def build():
    hidden = [layers.Dense(6, trainable=False), layers.LeakyReLU()]
    model = keras.Sequential([keras.Input([5]), *hidden, layers.Dense(2)])
    model.compile("adam", "mse")
    return model


def compile_anew(model):
    model.compile(keras.optimizers.RMSprop(0.01), quartic, metrics=["mae"])
    model.make_train_function()
    model.make_test_function()


def compile_with_own_class(model):
    model.compile("adam", Scaled())
    model.make_train_function()


class Unfreezer(keras.callbacks.Callback):
    def __init__(self, hook, at, then):
        super().__init__()
        self.then, self.calls = then, 0

        def count(*arguments, **logs):
            self.calls += 1
            if self.calls == at:
                self.model.layers[0].trainable = True
                self.model.layers[1].negative_slope = 0.9
                self.then(self.model)

        setattr(self, hook, count)


@pytest.mark.parametrize(
    ("hook", "at", "then"),
    quick_cases(
        [
            ("on_epoch_begin", 2, lambda model: None),
            ("on_train_begin", 1, compile_with_own_class),
            ("on_train_batch_begin", 5, compile_anew),
        ],
        1,
    ),
)
def test_unfreezing_follows_keras(hook, at, then):
    assert_like_keras(build, X, VALUES, epochs=3, validation_split=0.05, callbacks=lambda: [Unfreezer(hook, at, then)])


def two_fits(callback):
    model = build()
    first = vf.fit(model, X, VALUES, epochs=3, callbacks=[callback], **FIT)
    model.compile("sgd", "mse")
    return first.history, [vf.fit(model, X, VALUES, **FIT).history for _ in range(2)], vf.digest(model)


@pytest.mark.parametrize("then", quick_cases([lambda model: None, compile_anew], 0), ids=["settings", "compiled"])
def test_newcomers_repeat_the_change_within_the_fit_and_after_it(then):
    def script():
        return two_fits(Unfreezer("on_epoch_end", 1, then))

    assert Relay(3, 6, 18)(script) == Relay()(script)


@pytest.mark.slow
def test_a_newcomer_whose_own_first_hook_compiles_keeps_the_groups_optimizer():
    def script():
        model, optimizer = build(), keras.optimizers.Adam(0.1)

        def each_epoch(epoch, logs):
            if epoch == 1:
                model.layers[0].trainable = True
                model.compile(optimizer, "mse")
            optimizer.learning_rate = 0.1 / (1 + epoch)

        callback = keras.callbacks.LambdaCallback(on_epoch_begin=each_epoch)
        vf.fit(model, X, VALUES, epochs=4, callbacks=[callback], **FIT)
        return vf.digest(model), model.optimizer is optimizer

    assert Relay(6, 10)(script) == Relay()(script)


def test_a_finished_fit_that_is_passed_without_a_trace_still_gets_its_new_optimizer(tmp_path, monkeypatch):
    def script():
        vf.fit(model := build(), X, VALUES, epochs=2, callbacks=[Unfreezer("on_epoch_end", 1, compile_anew)], **FIT)
        return vf.digest(model)

    expected = run(tmp_path, script)
    monkeypatch.setattr(LoneWorker, "is_done_with", lambda self, model: True)
    assert run(tmp_path, script) == expected
