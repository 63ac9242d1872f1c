"""Losses that look across the batch, against Keras on the whole batch."""

import keras
import numpy as np
import pytest
from keras import layers, losses, ops

import virtualflow as vf
from tests.trainer.keras.lives import Flaky, Relay, run_in
from tests.trainer.keras.parity import CLASSES, TOKENS, VALUES, WEIGHTS, X, assert_like_keras, regressor, tagger, twins
from virtualflow.errors import FatalError
from virtualflow.worker.solo_group import SoloGroup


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


@pytest.mark.parametrize("virtual_nodes", [2, 16])
def test_rmse_takes_the_whole_batch_unasked(virtual_nodes, capfd):
    build = lambda: regressor(loss=rmse, metrics=["mae"])  # noqa: E731
    assert_like_keras(build, X, VALUES, sample_weight=WEIGHTS, virtual_nodes=virtual_nodes, validation_split=0.2)
    assert "couples" not in "".join(capfd.readouterr())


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
    [(LearntTemperature, VALUES), (lambda: regressor(loss=hardest_triplet), CLASSES)],
    ids=["contrastive", "triplet"],
)
def test_the_option_gives_a_loss_all_its_negatives(build, y):
    ours, _ = assert_like_keras(build, X, y, only_ours={"whole_batch_loss": True})
    expected = ours.evaluate(X, y, batch_size=16, verbose=0)
    assert vf.evaluate(ours, X, y, batch_size=16, verbose=0) == pytest.approx(expected, rel=1e-5)


def test_without_the_option_a_contrastive_loss_sees_one_node_and_the_warning_names_it(capfd):
    ours, theirs = twins(lambda: regressor(loss=contrastive))
    history = vf.fit(ours, X[:32], VALUES[:32], shuffle=False, virtual_nodes=2, verbose=0)
    assert "pass whole_batch_loss=True" in "".join(capfd.readouterr())
    assert history.history["loss"][0] == pytest.approx(theirs.evaluate(X[:32], VALUES[:32], 16, verbose=0), rel=1e-5)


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


def test_xla_and_16_bits():
    vf.init(xla=True)
    assert_like_keras(lambda: regressor(loss=rmse), X, VALUES)
    keras.config.set_dtype_policy("mixed_bfloat16")
    vf.init()
    assert_like_keras(lambda: regressor(loss=rmse), X, VALUES, tolerance=2e-3)


def test_the_bits_survive_interruptions_and_a_replaced_worker():
    def script():
        model = regressor(layers.Dropout(0.3), loss=rmse)
        return vf.fit(model, X, VALUES, batch_size=16, epochs=2, virtual_nodes=4, verbose=0).history, vf.digest(model)

    assert run_in(SoloGroup, script) == run_in(Flaky, script) == Relay(2)(script)


def test_outputs_that_are_not_rows_are_refused():
    model = keras.Sequential([layers.Dense(2), layers.Lambda(lambda x: x @ ops.transpose(x))])
    model.compile("sgd", lambda _, logits: ops.mean(ops.logsumexp(logits, 1)))
    with pytest.raises(FatalError, match=r"\(1, 1\) for one example and \(2, 2\) for two"):
        vf.fit(model, X, np.zeros(35), virtual_nodes=2, whole_batch_loss=True)
