"""Keras's optimizers, layers, metrics and precisions train on virtual nodes as they do on the whole batch."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, metrics, ops, optimizers

import virtualflow as vf
from tests.harness.sampling import quick_cases
from tests.trainer.tensorflow.keras.parity import (
    CLASSES,
    TOKENS,
    VALUES,
    WEIGHTS,
    X,
    assert_like_keras,
    assert_same_weights,
    classifier,
    regressor,
    twins,
)

NOT_STEPPERS = optimizers.Optimizer, optimizers.LossScaleOptimizer, getattr(optimizers, "MultiOptimizer", None)
OPTIMIZERS = [
    kind
    for kind in vars(optimizers).values()
    if isinstance(kind, type) and issubclass(kind, optimizers.Optimizer) and kind not in NOT_STEPPERS
]


@pytest.mark.parametrize("kind", quick_cases(OPTIMIZERS, OPTIMIZERS.index(optimizers.Adam)))
def test_every_optimizer(kind):
    def build():
        model = keras.Sequential([keras.Input([5]), layers.Dense(2, use_bias=False)])
        model.compile(kind(), "mse")
        model.optimizer.build(model.trainable_weights)  # Built in Keras's trace, ScheduleFreeAdamW starts from zeros.
        return model

    assert_like_keras(build, X, VALUES, epochs=1)


def test_adam_sees_an_embeddings_summed_gradient():
    class DenseGradient(layers.Embedding):
        def call(self, tokens):
            return ops.one_hot(ops.cast(tokens, "int32"), 9) @ self.embeddings

    def build(embedding):
        model = keras.Sequential([keras.Input([7]), embedding(9, 2), layers.Flatten(), layers.Dense(2)])
        model.compile("adam", "mse")
        return model

    ours, theirs = build(layers.Embedding), build(DenseGradient)
    theirs.set_weights(ours.get_weights())
    theirs.fit(TOKENS, VALUES, batch_size=16, shuffle=False, verbose=0)
    vf.fit(ours, TOKENS, VALUES, batch_size=16, shuffle=False, virtual_nodes=6, verbose=0)
    assert_same_weights(ours, theirs)


@pytest.mark.parametrize(
    "settings",
    quick_cases(
        [
            {"global_clipnorm": 0.05, "weight_decay": 0.1, "use_ema": True, "ema_momentum": 0.5},
            {"clipvalue": 0.01, "gradient_accumulation_steps": 2, "loss_scale_factor": 8.0},
            {"clipnorm": 0.05, "use_ema": True, "ema_overwrite_frequency": 2},
        ],
        1,
    ),
)
def test_clipping_decay_averages_and_schedules_apply_once_a_step(settings):
    def build():
        return classifier(optimizer=optimizers.SGD(optimizers.schedules.CosineDecay(0.5, 6), 0.9, **settings))

    assert_like_keras(build, X, CLASSES)


@pytest.mark.slow
def test_an_unbuilt_subclass_with_frozen_and_unused_weights():
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.frozen, self.head = layers.Dense(4, trainable=False), layers.Dense(2, kernel_constraint="non_neg")

        def build(self, shapes):
            self.unused = self.add_weight(shape=[3])

        def call(self, inputs):
            return self.head(self.frozen(inputs[0] * inputs[1]))

    def build():
        model = Net()
        model.compile(optimizers.AdamW(weight_decay=0.5), "mse")
        return model

    with pytest.warns(UserWarning, match="Gradients do not exist"):
        assert_like_keras(build, [X, X + 1], VALUES)


@pytest.mark.slow
def test_a_function_that_needs_autograph():
    @tf.function
    def folded(x):
        if tf.shape(x)[0] > 0:
            x = tf.abs(x)
        return x

    assert_like_keras(lambda: regressor(layers.Lambda(folded, output_shape=(6,))), X, VALUES)


@pytest.mark.slow
def test_batch_normalization_on_one_node_and_spectral_normalization_on_many():
    assert_like_keras(lambda: classifier(layers.BatchNormalization()), X, CLASSES, virtual_nodes=1)
    assert_like_keras(lambda: classifier(layers.SpectralNormalization(layers.Dense(4))), X, CLASSES)


def test_moving_statistics_are_the_nodes_average_by_rows():
    normalization = layers.BatchNormalization(momentum=0.0)
    model = keras.Sequential([keras.Input([5]), normalization, layers.Dense(2)])
    model.compile("sgd", "mse")
    vf.fit(model, X[:7], VALUES[:7], shuffle=False, virtual_nodes=2, whole_batch_loss=False, verbose=0)
    np.testing.assert_allclose(normalization.moving_mean, X[:7].mean(0), atol=1e-6)
    np.testing.assert_allclose(normalization.moving_variance, (4 * X[:4].var(0) + 3 * X[4:7].var(0)) / 7, atol=1e-6)


@pytest.mark.parametrize("policy", quick_cases(["mixed_float16", "mixed_bfloat16"], 0))
def test_mixed_precision(policy):
    keras.config.set_dtype_policy(policy)
    assert_like_keras(regressor, X, VALUES, tolerance=3e-3)


def test_an_overflow_on_one_node_skips_the_whole_step():
    keras.config.set_dtype_policy("mixed_float16")
    model, targets = regressor(), VALUES[:16].copy()
    targets[15] = 1e4
    before = model.get_weights()
    vf.fit(model, X[:16], targets, virtual_nodes=4, verbose=0)
    assert all(np.array_equal(*pair) for pair in zip(before, model.get_weights(), strict=True))
    assert model.optimizer.dynamic_scale.numpy() == model.optimizer.initial_scale / 2


@pytest.mark.slow
def test_stateful_and_custom_metrics_cover_the_whole_batch():
    class Hits(keras.Metric):
        def __init__(self):
            super().__init__(name="hits")
            self.hits = self.add_variable((), "zeros", "int32")

        def update_state(self, y_true, y_pred, sample_weight=None):
            self.hits.assign_add(ops.sum(ops.cast(ops.argmax(y_true, 1) == ops.argmax(y_pred, 1), "int32")))

        def result(self):
            return self.hits

    def mean_error(y_true, y_pred):
        return ops.mean(ops.abs(y_true - y_pred))

    def build():
        stateful = [metrics.AUC(), metrics.F1Score(), metrics.Precision(top_k=1), metrics.R2Score(), Hits(), mean_error]
        for index, metric in enumerate(stateful[:4]):
            metric.name = f"metric_{index}"
        return classifier(loss="categorical_crossentropy", metrics=stateful, weighted_metrics=["mae"])

    labels = np.eye(3, dtype="float32")[CLASSES]
    assert_like_keras(build, X, labels, sample_weight=WEIGHTS, validation_data=(X, labels))


def test_random_layers_draw_anew_for_each_node_and_step_and_equal_seeds_draw_alike():
    class Masks(keras.Model):
        def __init__(self):
            super().__init__()
            self.drops = [layers.Dropout(0.5, seed=seed) for seed in (1, 1, 2)]

        def call(self, x):
            return [
                *(drop(x, training=True) for drop in [*self.drops, self.drops[0]]),
                keras.random.normal(ops.shape(x)),
            ]

    first, same_seed, other_seed, second_use, unseeded = vf.predict(Masks(), np.ones((8, 64)), 4, 0, virtual_nodes=4)
    assert np.array_equal(first, same_seed)
    assert len(np.unique(np.concatenate([first, other_seed, second_use, unseeded]), axis=0)) == 32


@pytest.mark.slow
def test_recurrent_dropout_and_augmentation_follow_the_seed():
    def build():
        augmentation = [layers.RandomFlip(), layers.RandomRotation(0.1), layers.Reshape([4, 4])]
        model = keras.Sequential([keras.Input([4, 4, 1]), *augmentation, layers.LSTM(2, recurrent_dropout=0.5)])
        model.compile("sgd", "mse")
        return model

    images = np.random.default_rng(0).normal(size=(35, 4, 4, 1))
    model, _ = twins(build)
    start, digests = model.get_weights(), []
    for seed in (0, 0, 1):
        vf.init()
        model.set_weights(start)
        vf.fit(model, images, VALUES, shuffle=False, virtual_nodes=3, seed=seed, verbose=0)
        digests.append(np.concatenate([weight.ravel() for weight in model.get_weights()]).tobytes())
    assert digests[0] == digests[1] != digests[2]
