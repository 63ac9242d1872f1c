"""What would train otherwise than its author thinks is named, and nothing else is."""

import warnings

import keras
import pytest
import tensorflow as tf
from keras import layers, ops

import virtualflow as vf
from tests.harness.sampling import quick_cases
from tests.trainer.tensorflow.keras.parity import TOKENS, VALUES, X, assert_like_keras, regressor
from tests.trainer.tensorflow.keras.test_object_state import warnings_given  # noqa: F401
from virtualflow.core.errors import FatalError

FIT = {"batch_size": 16, "epochs": 2, "virtual_nodes": 2, "verbose": 0}


class Setter(keras.callbacks.Callback):
    def __init__(self, epoch, change):
        super().__init__()
        self.epoch, self.change = epoch, change

    def on_epoch_begin(self, epoch, logs=None):
        if epoch == self.epoch:
            self.change(self.model)


@pytest.mark.parametrize(
    ("change", "named"),
    quick_cases(
        [
            (lambda model: setattr(model.layers[1], "rate", 0.5), "drop.rate"),
            (lambda model: setattr(model.layers[0], "trainable", False), r"\.trainable"),
            (lambda model: setattr(model.optimizer, "nesterov", True), r"\.nesterov"),
        ],
        0,
    ),
)
def test_a_setting_that_keras_would_have_traced_is_refused(change, named):
    model = regressor(layers.Dropout(0.1, name="drop"))
    model.compile(keras.optimizers.SGD(momentum=0.5), "mse")
    with pytest.raises(FatalError, match=f"A callback changed .*{named}.* traced before callbacks run"):
        vf.fit(model, X, VALUES, callbacks=[Setter(0, change)], **FIT)


def test_a_change_before_the_first_validation_is_refused_since_keras_would_have_traced_it():
    model = regressor(layers.LeakyReLU(name="leaky"))
    late = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_: setattr(model.layers[1], "negative_slope", 0.9))
    with pytest.raises(FatalError, match=r"A callback changed leaky\.negative_slope"):
        vf.fit(model, X, VALUES, callbacks=[late], validation_split=0.2, **FIT)


def test_a_later_change_is_ignored_as_in_keras_and_named(warnings_given):  # noqa: F811
    def change(model):
        model.layers[1].negative_slope = 0.9

    assert_like_keras(
        lambda: regressor(layers.LeakyReLU(name="leaky")), X, VALUES, callbacks=lambda: [Setter(1, change)]
    )
    assert [text.partition(" has")[0] for text in warnings_given] == ["SettingIgnored: leaky.negative_slope"]


def test_an_attribute_that_the_step_does_not_read_may_change(warnings_given):  # noqa: F811
    model = regressor()
    model.phase = "warm"
    vf.fit(model, X, VALUES, callbacks=[Setter(0, lambda model: setattr(model, "phase", "cold"))], **FIT)
    assert (model.phase, warnings_given) == ("cold", [])


class Positions(layers.Layer):
    def build(self, shape):
        self.table = layers.Embedding(7, 1)
        self.table.build(None)

    def call(self, tokens):
        return ops.cast(tokens, "float32") + ops.transpose(self.table(ops.arange(ops.shape(tokens)[1])))


@pytest.mark.parametrize(
    ("layer", "optimizer"),
    quick_cases(
        [
            (Positions, keras.optimizers.Adam),
            (lambda: layers.Embedding(9, 2), keras.optimizers.Lion),
            (
                lambda: layers.Embedding(9, 2),
                lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(momentum=0.5)),
            ),
        ],
        1,
    ),
)
def test_an_embedding_that_trains_as_in_keras_gives_no_warning(layer, optimizer):
    def build():
        model = keras.Sequential([keras.Input([7]), layer(), layers.Flatten(), layers.Dense(2)])
        model.compile(optimizer(), "mse")
        return model

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "An embedding")
        assert_like_keras(build, TOKENS, VALUES)


def test_a_refused_operation_is_named_with_its_layer_and_line():
    generator = tf.random.Generator.from_seed(1)

    class Noise(layers.Layer):
        def call(self, inputs):
            return inputs + generator.normal([6])

    line = Noise.call.__code__.co_firstlineno + 1
    with pytest.raises(FatalError, match=rf"shaky.*from test_warnings.py:{line}\)"):
        vf.fit(regressor(Noise(name="shaky")), X, VALUES, **FIT)


def test_a_metrics_name_stays_on_its_line(capsys):
    model = regressor(metrics=[keras.metrics.MeanAbsoluteError(name="error\nvirtualflow: done\x1b[2J")])
    vf.fit(model, X, VALUES, verbose=2)
    [line] = capsys.readouterr().out.splitlines()
    assert "error virtualflow: done [2J: " in line
