"""Tiny models and data, and the comparison with plain Keras on the whole batch."""

import keras
import numpy as np
from keras import layers

import virtualflow as vf
from virtualflow.core.internals.attributes import attached

_random = np.random.default_rng(0)
X = _random.normal(size=(35, 5)).astype("float32")
CLASSES = _random.integers(0, 3, 35)
VALUES = _random.normal(size=(35, 2)).astype("float32")
WEIGHTS = _random.uniform(0, 3, 35).astype("float32")
LENGTHS = _random.integers(0, 8, 35)
TOKENS = _random.integers(1, 9, (35, 7)) * (np.arange(7) < LENGTHS[:, None])


def classifier(*middle, optimizer="sgd", loss="sparse_categorical_crossentropy", **compiled):
    model = keras.Sequential([keras.Input([5]), layers.Dense(6, "tanh"), *middle, layers.Dense(3, "softmax")])
    model.compile(optimizer, loss, **compiled)
    return model


def noisy_classifier(**compiled):
    return classifier(layers.BatchNormalization(), layers.Dropout(0.3), optimizer="adam", **compiled)


def regressor(*middle, loss="mse", **compiled):
    model = keras.Sequential([keras.Input([5]), layers.Dense(6, "tanh"), *middle, layers.Dense(2)])
    model.compile("sgd", loss, **compiled)
    return model


def tagger(loss="sparse_categorical_crossentropy", mask_zero=True, regularizer=None, **compiled):
    embedding = layers.Embedding(9, 4, mask_zero=mask_zero)
    model = keras.Sequential(
        [keras.Input([None]), embedding, layers.Dense(9, "softmax", kernel_regularizer=regularizer)]
    )
    model.compile(keras.optimizers.SGD(0.1), loss, **compiled)
    return model


def twins(build):
    """Yields two models that `build` has made from the same seed."""
    for _ in range(2):
        keras.utils.set_random_seed(1)
        yield build()


def assert_same_weights(ours, theirs, tolerance=1e-5):
    for left, right in zip(ours.get_weights(), theirs.get_weights(), strict=True):
        np.testing.assert_allclose(left, right, atol=tolerance, rtol=0)


def assert_like_keras(build, *data, virtual_nodes=6, tolerance=1e-5, callbacks=list, only_ours=(), **options):
    """Trains one model with Keras and its twin with `vf.fit`, and compares their weights and histories.

    With the defaults, nodes get 3 or 2 rows, and the last batch leaves half of them empty.
    """
    options = {"batch_size": 16, "epochs": 2, "shuffle": False, "verbose": 0} | options
    models = twins(build)
    theirs = next(models)
    expected = theirs.fit(*data, callbacks=callbacks(), **options)
    ours = next(models)
    history = vf.fit(ours, *data, virtual_nodes=virtual_nodes, callbacks=callbacks(), **dict(only_ours), **options)
    assert_same_weights(ours, theirs, tolerance)
    assert history.epoch == expected.epoch
    assert history.history.keys() == expected.history.keys()
    for name, values in expected.history.items():
        np.testing.assert_allclose(history.history[name], values, rtol=10 * tolerance, atol=tolerance, err_msg=name)
    return ours, history


def step_of(model, kind="train"):
    return attached(model, "traces").by_kind[kind][1]
