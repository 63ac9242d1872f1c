"""Losses, metrics and layers that look across the batch, against Keras on the whole batch."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, losses, ops

import virtualflow as vf
from tests.harness.sampling import quick_cases
from tests.trainer.tensorflow.keras.one_process_faults import Flaky, Relay, run_in
from tests.trainer.tensorflow.keras.parity import (
    CLASSES,
    TOKENS,
    VALUES,
    WEIGHTS,
    X,
    assert_like_keras,
    regressor,
    step_of,
    tagger,
    twins,
)
from tests.trainer.tensorflow.keras.test_object_state import warnings_given  # noqa: F401
from virtualflow.core.group.solo_group import SoloGroup


def rmse(y_true, y_pred):
    return ops.sqrt(ops.mean((y_true - y_pred) ** 2))


def contrastive(y_true, y_pred, scale=1.0):
    return ops.logsumexp(scale * y_true @ ops.transpose(y_pred), 1) - scale * ops.sum(y_true * y_pred, 1)


def hardest_triplet(labels, embeddings):
    distances = ops.sum((embeddings[:, None] - embeddings[None]) ** 2, -1)
    same = ops.cast(labels[:, None] == labels[None], "float32")
    return ops.mean(ops.relu(ops.max(distances * same, 1) - ops.min(distances + 1e3 * same, 1) + 1))


class LearntTemperature(keras.Model):
    def __init__(self):
        super().__init__()
        self.body, self.scale = regressor(), self.add_weight(initializer="ones")
        self.compile("sgd", lambda y_true, y_pred: contrastive(y_true, y_pred, self.scale))

    def call(self, x):
        return self.body(x)


@pytest.mark.parametrize("virtual_nodes", quick_cases([2, 16], 1))
def test_rmse_takes_the_whole_batch_unasked(virtual_nodes):
    build = lambda: regressor(loss=rmse, metrics=["mae"])  # noqa: E731
    assert_like_keras(build, X, VALUES, sample_weight=WEIGHTS, virtual_nodes=virtual_nodes, validation_split=0.2)


@pytest.mark.slow
def test_dice_beside_a_masked_loss_and_a_regularizer():
    def build():
        tokens = keras.Input([7])
        hidden = layers.Embedding(9, 4, mask_zero=True)(tokens)
        tags = layers.Dense(9, "softmax", kernel_regularizer="l2", name="tags")(hidden)
        marks = layers.Dense(1, "sigmoid", name="marks")(layers.Embedding(9, 2)(tokens))
        model = keras.Model(tokens, [tags, marks])
        model.compile(keras.optimizers.SGD(0.5), ["sparse_categorical_crossentropy", "dice"], loss_weights=[1, 3])
        return model

    assert_like_keras(build, TOKENS[:32], [TOKENS[:32], (TOKENS[:32, :, None] > 4).astype("float32")])


@pytest.mark.parametrize(
    ("build", "y"),
    quick_cases([(LearntTemperature, VALUES), (lambda: regressor(loss=hardest_triplet), CLASSES)], 0),
    ids=["contrastive", "triplet"],
)
def test_a_loss_gets_all_its_negatives_in_one_round(build, y):
    ours, _ = assert_like_keras(build, X, y)
    assert step_of(ours).rounds == 1
    expected = ours.evaluate(X, y, batch_size=16, verbose=0)
    assert vf.evaluate(ours, X, y, batch_size=16, verbose=0) == pytest.approx(expected, rel=1e-5)


def test_a_loss_for_each_node_can_be_asked_for():
    ours, theirs = twins(lambda: regressor(loss=contrastive))
    history = vf.fit(ours, X[:32], VALUES[:32], shuffle=False, virtual_nodes=2, whole_batch_loss=False, verbose=0)
    assert step_of(ours).rounds == 0
    assert history.history["loss"][0] == pytest.approx(theirs.evaluate(X[:32], VALUES[:32], 16, verbose=0), rel=1e-5)


@pytest.mark.slow
def test_a_masked_loss_and_a_metric_inside_an_overridden_compute_loss():
    class Rooted(keras.Sequential):
        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            loss = super().compute_loss(x, y, y_pred, sample_weight)
            self.inner.update_state(loss)
            return ops.sqrt(loss)

    def build():
        model = Rooted(tagger(regularizer="l2").layers)
        model.inner = keras.metrics.Mean(name="inner")
        model.compile("sgd", losses.SparseCategoricalCrossentropy())
        return model

    assert_like_keras(build, TOKENS, TOKENS)


@pytest.mark.slow
def test_xla_and_16_bits():
    vf.init(xla=True)
    assert_like_keras(lambda: regressor(loss=rmse), X, VALUES)
    keras.config.set_dtype_policy("mixed_bfloat16")
    vf.init()
    assert_like_keras(lambda: regressor(loss=rmse), X, VALUES, tolerance=2e-3)


@pytest.mark.slow
def test_the_bits_survive_interruptions_and_a_replaced_worker():
    def script():
        model = regressor(layers.Dropout(0.3), loss=rmse)
        return vf.fit(model, X, VALUES, batch_size=16, epochs=2, virtual_nodes=4, verbose=0).history, vf.digest(model)

    assert run_in(SoloGroup, script) == run_in(Flaky, script) == Relay(2)(script)


def test_a_model_whose_outputs_compare_all_rows_with_all():
    def build():
        model = keras.Sequential([keras.Input([5]), layers.Dense(2), layers.Lambda(lambda x: x @ ops.transpose(x))])
        model.compile("sgd", lambda _, logits: ops.mean(ops.logsumexp(logits, 1)))
        return model

    assert_like_keras(build, X, np.zeros(35))


class Across(layers.Layer):
    def __init__(self, function):
        super().__init__()
        self.function, self.state = function, self.add_weight([6], "zeros", trainable=False)

    def compute_output_shape(self, shape):
        return shape

    def call(self, x, training=False):
        if training:
            self.state.assign(0.5 * self.state + ops.max(x, 0) + ops.sum(x, 0) / 9 + x[0])
        return self.function(x) + self.state / 9


def attending(x):
    return ops.softmax(x @ ops.transpose(x)) @ x


@pytest.mark.slow
def test_layers_that_cross_rows_and_keep_state_train_evaluate_and_predict_as_in_keras():
    def build():
        return regressor(Across(lambda x: x - ops.mean(x, 0)), layers.Dense(6), Across(attending))

    model, _ = assert_like_keras(build, X, VALUES, validation_split=0.3)
    assert step_of(model).divided
    np.testing.assert_allclose(vf.predict(model, X, 16, verbose=0), model.predict(X, 16, verbose=0), atol=1e-5)


@pytest.mark.slow
def test_a_python_function_is_not_taken_for_row_wise():
    def ranks(x):
        found = tf.numpy_function(lambda x: x.argsort(0).astype("float32"), [tf.stop_gradient(x)], x.dtype)
        return x * tf.ensure_shape(found, x.shape) / 16

    assert_like_keras(lambda: regressor(Across(ranks)), X, VALUES, epochs=1)


@pytest.mark.slow
def test_a_metric_that_is_a_function_of_the_batch():
    def worst(y_true, y_pred):
        return ops.max(ops.abs(y_true - y_pred)) / ops.std(y_pred)

    assert_like_keras(lambda: regressor(metrics=[worst, keras.metrics.CosineSimilarity(axis=0)]), X, VALUES)


def test_every_node_mixes_rows_with_the_same_draws():
    def mixed(x):
        weight, order = keras.random.uniform([]), tf.random.shuffle(tf.range(tf.shape(x)[0]))
        return weight * x + (1 - weight) * tf.gather(x, order)

    model = keras.Sequential([keras.Input([5]), layers.Lambda(mixed, output_shape=(5,))])
    model.compile("sgd", lambda _, y_pred: ops.sum(y_pred))
    total = vf.evaluate(model, X, VALUES, batch_size=35, virtual_nodes=6, verbose=0)
    assert total == pytest.approx(X.sum(), rel=1e-4)


@pytest.mark.slow
def test_what_no_exchange_can_serve_runs_on_one_node_and_is_named(warnings_given):  # noqa: F811
    class Centering(layers.SimpleRNNCell):
        def call(self, inputs, states, training=False):
            return super().call(inputs - ops.mean(inputs, 0), states)

    class Recurrent(layers.Layer):
        def __init__(self):
            super().__init__(name="centering")
            self.inner = layers.RNN(Centering(2))

        def call(self, x):
            return self.inner(ops.reshape(x, (-1, 3, 2)))

    model, _ = assert_like_keras(lambda: regressor(Recurrent()), X, VALUES)
    [warning] = warnings_given
    line = Recurrent.call.__code__.co_firstlineno + 1
    assert warning.startswith("UndividedBatch") and f"while, from test_whole_batch_losses.py:{line}." in warning
    assert not step_of(model).divided


def test_a_custom_gradient_that_spans_an_exchange():
    @tf.custom_gradient
    def centered(x):
        return x - tf.reduce_mean(x, 0), lambda upstream: upstream - tf.reduce_mean(upstream, 0)

    assert_like_keras(lambda: regressor(Across(centered)), X, VALUES, epochs=1)


@pytest.mark.parametrize(
    ("backwards", "is_divided"),
    quick_cases(
        [
            (lambda x, upstream: upstream, True),
            (lambda x, upstream: -upstream * tf.sigmoid(x) / 2, True),
            (lambda x, upstream: tf.where(tf.abs(x) < 0.5, upstream, tf.zeros_like(upstream)), True),
            (lambda x, upstream: tf.clip_by_norm(upstream, 0.05), False),
            (lambda x, upstream: tf.clip_by_value(upstream, -0.01, 0.01), False),
            (lambda x, upstream: upstream - tf.reduce_mean(upstream, 0), False),
            (lambda x, upstream: upstream * tf.reduce_max(x), False),
            (lambda x, upstream: upstream + x / 100, False),
        ],
        1,
        3,
    ),
)
def test_a_backward_function_runs_on_each_node_only_if_it_is_linear_and_keeps_rows_apart(backwards, is_divided):
    @tf.custom_gradient
    def rounded(x):
        return tf.round(4 * x) / 4, lambda upstream: backwards(x, upstream)

    model, _ = assert_like_keras(lambda: regressor(Across(rounded)), X, VALUES, epochs=1)
    assert step_of(model).divided == is_divided


@pytest.mark.slow
def test_a_backward_function_within_a_traced_function():
    @tf.function(autograph=False)
    @tf.custom_gradient
    def clipped(x):
        return tf.identity(x), lambda upstream: tf.clip_by_norm(upstream, 0.05)

    assert_like_keras(lambda: regressor(Across(clipped)), X, VALUES, epochs=1)
