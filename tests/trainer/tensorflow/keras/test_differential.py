"""Seeded combinations of layers, losses, weights, optimizers, precision and callbacks, against `model.fit`.

Each runs long enough for loss scales, schedules and accumulators to move. A value that was traced as a constant shows.
"""

import random

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks, layers, optimizers

import virtualflow as vf
from tests.harness.sampling import quick_cases, sweep
from tests.trainer.tensorflow.keras.parity import CLASSES, WEIGHTS, X, twins

MIDDLES = [
    lambda: layers.LayerNormalization(),
    lambda: layers.Dense(5, "gelu", kernel_regularizer="l2"),
    lambda: layers.Dense(4, "tanh", kernel_constraint=keras.constraints.MaxNorm(0.8)),
    lambda: layers.Dense(4, "tanh", trainable=False),
    lambda: layers.PReLU(),
]
LOSSES = ["sparse_categorical_crossentropy", keras.losses.SparseCategoricalCrossentropy(ignore_class=2)]
WEIGHTINGS = [{}, {"sample_weight": WEIGHTS}, {"class_weight": {0: 0.5, 1: 2.0, 2: 1.0}}]
OPTIMIZERS = [
    lambda rate: optimizers.SGD(rate, momentum=0.9),
    lambda rate: optimizers.SGD(rate, gradient_accumulation_steps=3),
    lambda rate: optimizers.SGD(rate, use_ema=True, ema_overwrite_frequency=4),
    lambda rate: optimizers.AdamW(rate, epsilon=0.01, global_clipnorm=0.5),
    lambda rate: optimizers.RMSprop(rate, epsilon=0.01, loss_scale_factor=8.0),
]
CALLBACKS = [
    lambda: [],
    lambda: [callbacks.LearningRateScheduler(lambda epoch: 0.03 / (1 + epoch))],
    lambda: [callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=1, min_delta=10)],
    lambda: [callbacks.EarlyStopping("loss", patience=4, min_delta=10, restore_best_weights=True)],
]
TOLERANCES = {"float32": 2e-5, "mixed_float16": 5e-3, "mixed_bfloat16": 3e-2}


def compare(seed):
    chance = random.Random(seed)
    policy = list(TOLERANCES)[seed % 3]
    middles, loss, weighting = chance.sample(MIDDLES, 2), chance.choice(LOSSES), chance.choice(WEIGHTINGS)
    make_optimizer, make_callbacks = chance.choice(OPTIMIZERS), chance.choice(CALLBACKS)
    decays, has_input, nodes = make_callbacks is CALLBACKS[0], chance.random() < 0.5, chance.choice([1, 3, 4])
    keras.config.set_dtype_policy(policy)

    def build():
        head = layers.Dense(3, "softmax", dtype="float32")
        model = keras.Sequential(
            [keras.Input([5])] * has_input + [layers.Dense(6, "tanh"), *(m() for m in middles), head]
        )
        optimizer = make_optimizer(optimizers.schedules.CosineDecay(0.03, 20) if decays else 0.03)
        if policy == "mixed_float16":
            optimizer.loss_scale_factor = None
            # The scale rises, and stays well clear of where rounding would decide on an overflow.
            optimizer = optimizers.LossScaleOptimizer(optimizer, initial_scale=4.0, dynamic_growth_steps=4)
        model.compile(optimizer, loss, weighted_metrics=["sparse_categorical_crossentropy"])
        return model

    options = {"batch_size": 12, "epochs": 8, "shuffle": False, "verbose": 0, **weighting}
    models = twins(build)
    expected = (theirs := next(models)).fit(X, CLASSES, callbacks=make_callbacks(), **options).history
    history = vf.fit(
        ours := next(models), X, CLASSES, callbacks=make_callbacks(), virtual_nodes=nodes, **options
    ).history

    tolerance = TOLERANCES[policy]
    assert history.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(history[name], values, rtol=tolerance, atol=tolerance, err_msg=name)
    for left, right in zip(ours.weights, theirs.weights, strict=True):
        np.testing.assert_allclose(left.numpy(), right.numpy(), atol=tolerance, rtol=0, err_msg=left.path)
    counters = [[v.numpy() for v in m.optimizer.variables if not v.shape] for m in (ours, theirs)]
    np.testing.assert_allclose(*counters, rtol=1e-5)


# Between them, these seeds make every choice above.
@pytest.mark.parametrize("seed", sweep(30, quick=[0], slow=[1, 2, 3, 5, 6, 7, 14, 24]))
def test_a_combination_trains_as_in_keras(seed):
    compare(seed)


class OwnStep(keras.Sequential):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.compute_loss(y=data[1], y_pred=self(data[0], training=True))
            scaled = self.optimizer.scale_loss(loss)
        gradients = tape.gradient(scaled, self.trainable_weights)
        vf.apply_gradients(self.optimizer, zip(gradients, self.trainable_weights, strict=True))
        return {"loss": loss}


@pytest.mark.parametrize("kind", quick_cases([keras.Sequential, OwnStep], 0))
def test_a_loss_scale_that_starts_too_high_falls_until_updates_are_made(kind):
    keras.config.set_dtype_policy("mixed_float16")

    def build():
        model = kind([keras.Input([5]), layers.Dense(8, "relu"), layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    theirs, ours = twins(build)
    options = {"batch_size": 7, "epochs": 8, "shuffle": False, "verbose": 0}
    theirs.fit(X, 3 * X.sum(axis=1), **options)
    vf.fit(ours, X, 3 * X.sum(axis=1), virtual_nodes=1, **options)

    updates = [int(model.optimizer.inner_optimizer.iterations) for model in (ours, theirs)]
    assert 25 < updates[0] == updates[1] < 40
    np.testing.assert_allclose(ours.weights[0].numpy(), theirs.weights[0].numpy(), atol=0.02)
