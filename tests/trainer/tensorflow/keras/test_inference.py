"""`vf.evaluate` and `vf.predict` return what Keras returns."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import virtualflow as vf
from tests.trainer.tensorflow.keras.parity import CLASSES, TOKENS, WEIGHTS, X, noisy_classifier, tagger


def test_evaluate_returns_what_keras_returns():
    model = noisy_classifier(metrics=["accuracy"], weighted_metrics=["sparse_categorical_crossentropy"])
    for options in ({"sample_weight": WEIGHTS}, {"steps": 2, "return_dict": True}):
        expected = model.evaluate(X, CLASSES, 16, 0, **options)
        assert vf.evaluate(model, X, CLASSES, 16, 0, virtual_nodes=6, **options) == pytest.approx(expected, rel=1e-5)


def test_predictions_keep_their_order_and_nesting():
    inputs = keras.Input([5])
    model = keras.Model(inputs, {"same": layers.Identity()(inputs), "pair": [layers.Dense(n)(inputs) for n in (1, 2)]})
    predictions = vf.predict(model, X, batch_size=16, virtual_nodes=6, verbose=0)
    assert np.array_equal(predictions["same"], X)
    keras.tree.map_structure(
        lambda *pair: np.testing.assert_allclose(*pair, atol=1e-6), predictions, model.predict(X, verbose=0)
    )


def test_batches_of_different_lengths_give_ragged_predictions_as_in_keras():
    dataset = tf.data.Dataset.range(2, 5).map(lambda length: tf.constant(TOKENS)[:4, :length])
    model = tagger()
    predictions, expected = vf.predict(model, dataset, virtual_nodes=3, verbose=0), model.predict(dataset, verbose=0)
    assert predictions.row_lengths().numpy().tolist() == expected.row_lengths().numpy().tolist()
    np.testing.assert_allclose(predictions.flat_values, expected.flat_values, atol=1e-6)
