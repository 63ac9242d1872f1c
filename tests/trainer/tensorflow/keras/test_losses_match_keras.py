import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, losses, ops
from packaging.version import Version

import virtualflow as vf
from tests.harness.sampling import quick_cases
from tests.trainer.tensorflow.keras.parity import (
    CLASSES,
    TOKENS,
    VALUES,
    WEIGHTS,
    X,
    assert_like_keras,
    classifier,
    regressor,
    step_of,
    tagger,
)


class Penalty(layers.Layer):
    def __init__(self, *penalties, only_training=False):
        super().__init__()
        self.penalties, self.only_training = penalties, only_training

    def call(self, x, training=False):
        if training or not self.only_training:
            for penalty in self.penalties:
                self.add_loss(0.1 * penalty(x))
        return x


def test_twenty_sgd_steps_end_within_1e_5_of_keras():
    model, _ = assert_like_keras(classifier, X[:32], CLASSES[:32], epochs=10, virtual_nodes=8)
    assert model.optimizer.iterations.numpy() == 20


@pytest.mark.parametrize("regularizer", quick_cases([None, "l2"], 0))
def test_nodes_with_11_101_and_0_valid_tokens_are_weighted_by_tokens(regularizer):
    tokens = np.random.default_rng(0).integers(1, 9, (3, 101)) * (np.arange(101) < np.array([[11], [101], [0]]))
    assert_like_keras(lambda: tagger(regularizer=regularizer, metrics=["accuracy"]), tokens, tokens, virtual_nodes=3)


@pytest.mark.slow
def test_ignored_classes_do_not_count():
    def build():
        return tagger(losses.SparseCategoricalCrossentropy(ignore_class=0), mask_zero=False)

    assert_like_keras(build, TOKENS, TOKENS, validation_data=(TOKENS, TOKENS))


@pytest.mark.parametrize(
    "reduction", quick_cases(["sum_over_batch_size", "mean", "mean_with_sample_weight", "sum", None], 2, 3)
)
def test_every_reduction_with_sample_weights(reduction):
    assert_like_keras(lambda: regressor(loss=losses.Huber(reduction=reduction)), X, VALUES, sample_weight=WEIGHTS)


@pytest.mark.slow
def test_mask_and_token_weights_together():
    def build():
        return tagger(losses.SparseCategoricalCrossentropy(reduction="mean_with_sample_weight"))

    assert_like_keras(build, TOKENS, TOKENS, sample_weight=np.abs(X[:, :1] + np.arange(7, dtype="float32")))


def test_class_weights():
    def build():
        return classifier(weighted_metrics=["accuracy"])

    assert_like_keras(build, X, CLASSES, class_weight={0: 3.0, 1: 0.2}, validation_split=0.2)


def test_regularizers_and_added_means_sums_and_vectors():
    def build():
        penalty = Penalty(lambda x: ops.mean(x**2), lambda x: ops.sum(x**2), lambda x: ops.mean(x**2, 1))
        return regressor(layers.Dense(4, kernel_regularizer="l2", activity_regularizer="l1"), penalty)

    assert_like_keras(build, X, VALUES, validation_split=0.3)


@pytest.mark.slow
def test_a_sum_that_is_added_only_in_training_and_starts_at_zero():
    def build():
        penalty = Penalty(lambda x: ops.sum(x**2), only_training=True)
        return regressor(layers.Dense(4, kernel_initializer="zeros"), penalty)

    assert_like_keras(build, X, VALUES, epochs=4)


@pytest.mark.parametrize(("reduce", "factor"), [(ops.mean, 1), (ops.sum, 16)])
def test_a_noisy_added_loss_is_told_for_a_mean_or_a_sum(reduce, factor):
    model = regressor(
        Penalty(lambda x: reduce(10 + 0 * x[:, 0] + keras.random.normal(ops.shape(x)[:1], 0, 0.1))), loss=None
    )
    assert vf.evaluate(model, X[:16], virtual_nodes=4, verbose=0) == pytest.approx(factor, rel=0.02)


def masked_mean(y_true, y_pred):
    mask = tf.cast(y_true != 0, tf.float32)
    return tf.reduce_sum(losses.sparse_categorical_crossentropy(y_true, y_pred) * mask) / tf.reduce_sum(mask)


def valid_tokens_only(y_true, y_pred):
    return tf.boolean_mask(losses.sparse_categorical_crossentropy(y_true, y_pred), y_true != 0)


def summed(y_true, y_pred):
    return ops.sum(losses.sparse_categorical_crossentropy(y_true, y_pred)) / 32


@pytest.mark.parametrize("loss", quick_cases([masked_mean, valid_tokens_only, summed], 0))
def test_custom_losses_that_reduce_by_themselves(loss):
    assert_like_keras(lambda: tagger(loss, mask_zero=False), TOKENS, TOKENS)


@pytest.mark.slow
def test_several_inputs_and_outputs_with_different_denominators():
    def build():
        inputs = {"tokens": keras.Input([7], name="tokens"), "numbers": keras.Input([5], name="numbers")}
        tags = layers.Dense(9, "softmax", name="tags")(layers.Embedding(9, 4, mask_zero=True)(inputs["tokens"]))
        model = keras.Model(inputs, {"tags": tags, "values": layers.Dense(2, name="values")(inputs["numbers"])})
        loss = {"tags": "sparse_categorical_crossentropy", "values": "mse"}
        model.compile("sgd", loss, loss_weights={"tags": 2.0, "values": 0.5}, metrics={"values": ["mae"]})
        return model

    # From 3.16 on, Keras's log of one output's loss counts a short batch as one row, because it retraces for it.
    rows = slice(32 if Version(keras.__version__) >= Version("3.16") else None)
    x, y = {"tokens": TOKENS[rows], "numbers": X[rows]}, {"tags": TOKENS[rows], "values": VALUES[rows]}
    assert_like_keras(build, x, y, sample_weight=WEIGHTS[rows, None])


def test_an_overridden_compute_loss():
    class Scaled(keras.Sequential):
        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            return 3 * super().compute_loss(x, y, y_pred, sample_weight) + ops.mean(ops.abs(y_pred))

    def build():
        model = Scaled([layers.Dense(2)])
        model.compile("sgd", "mse")
        return model

    assert_like_keras(build, X, VALUES)


def test_a_sum_a_mean_and_a_constant_in_one_added_loss_need_no_further_exchange():
    model, _ = assert_like_keras(lambda: regressor(Penalty(lambda x: ops.sum(x**2) + ops.mean(x**2) + 1)), X, VALUES)
    assert step_of(model).rounds == 0


def test_a_masked_mean_is_no_plain_mean_though_the_first_batch_has_no_padding():
    tokens = np.concatenate([np.maximum(TOKENS[:16], 1), TOKENS])
    data = tf.data.Dataset.from_tensor_slices((tokens, tokens)).batch(16)
    model, _ = assert_like_keras(lambda: tagger(masked_mean, mask_zero=False), data, batch_size=None)
    assert step_of(model).rounds == 0


@pytest.mark.slow
def test_class_weights_of_negative_labels():
    labels = np.where(VALUES[:, :1] > 0, 1, -1) * np.where(CLASSES[:, None], 1, 2)

    def build():
        model = keras.Sequential([keras.Input([5]), layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    assert_like_keras(build, X, labels, class_weight={-1: 5.0, 1: 0.5})
