"""Steps that the script writes itself train as they do on the whole batch, or are refused."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import virtualflow as vf
from tests.harness.sampling import quick_cases
from tests.trainer.tensorflow.keras.one_process_faults import Flaky, Relay, run_in
from tests.trainer.tensorflow.keras.parity import (
    TOKENS,
    VALUES,
    X,
    assert_like_keras,
    assert_same_weights,
    regressor,
    step_of,
    tagger,
    twins,
)
from virtualflow.core.errors import FatalError
from virtualflow.core.group.solo_group import SoloGroup


class Gan(keras.Model):
    """The generator's step sees the updated critic, and an average follows the updated generator."""

    def __init__(self, noisy=False):
        super().__init__()
        self.generator, self.average, self.critic = layers.Dense(2), layers.Dense(2), layers.Dense(1)
        self.generator_optimizer, self.critic_optimizer = keras.optimizers.Adam(0.1), keras.optimizers.SGD(0.5, 0.5)
        self.tracker = keras.metrics.Mean(name="tracker")
        self.seeds = keras.random.SeedGenerator(1) if noisy else None
        self.average.build([None, 5])
        self.compile(optimizer=None)

    @tf.function
    def train_step(self, data):
        noise, real = data
        if self.seeds:
            noise = keras.random.normal(ops.shape(noise), seed=self.seeds) + tf.random.uniform(tf.shape(noise))
        with tf.GradientTape() as tape:
            fake = self.generator(noise)
            critic_loss = ops.mean(ops.softplus(self.critic(fake)) + ops.softplus(-self.critic(real)))
        weights = self.critic.trainable_weights
        self.critic_optimizer.apply_gradients(zip(tape.gradient(critic_loss, weights), weights, strict=True))
        with tf.GradientTape() as tape:
            generator_loss = ops.mean(ops.softplus(-self.critic(self.generator(noise))))
        weights = self.generator.trainable_weights
        self.generator_optimizer.apply(tape.gradient(generator_loss, weights), weights)
        for average, weight in zip(self.average.weights, weights, strict=True):
            average.assign(0.5 * average + 0.5 * weight)
        self.tracker.update_state(critic_loss)
        return {"critic": self.tracker.result(), "generator": generator_loss}


@pytest.mark.slow
def test_a_gan_with_two_optimizers_matches_keras():
    model, _ = assert_like_keras(Gan, X, VALUES)
    assert step_of(model).rounds == 0


@pytest.mark.slow
def test_a_gan_keeps_its_bits_through_interruptions_between_its_updates_and_a_replaced_worker():
    def script():
        model = Gan(noisy=True)
        history = vf.fit(model, X, VALUES, batch_size=16, epochs=2, virtual_nodes=4, verbose=0)
        return vf.digest(model), history.history

    before = Flaky.interruptions
    assert run_in(SoloGroup, script) == run_in(Flaky, script) == Relay(2)(script)
    assert Flaky.interruptions - before == 6 * 3 + 2


def own_step(model):
    def step(batch):
        tokens, targets = batch
        with tf.GradientTape() as tape:
            valid = ops.cast(tokens != 0, "float32")
            loss = ops.sum(keras.losses.sparse_categorical_crossentropy(targets, model(tokens)) * valid) / ops.sum(
                valid
            )
        gradients = tape.gradient(loss, model.trainable_weights)
        pairs = zip(gradients, model.trainable_weights, strict=True)
        vf.apply_gradients(model.optimizer, pairs, weight=ops.sum(valid))

    return step


def test_a_loop_of_ones_own_weighted_by_tokens_matches_keras():
    tokens = np.concatenate([0 * TOKENS[:3], TOKENS])
    ours, theirs = twins(tagger)
    step = own_step(ours)
    for _ in range(2):
        theirs.fit(tokens, tokens, batch_size=16, shuffle=False, verbose=0)
        vf.train(step, tokens, tokens, state=[ours, ours.optimizer], batch_size=16, shuffle=False, virtual_nodes=6)
    assert_same_weights(ours, theirs)


class Unchanged(keras.Sequential):
    def train_step(self, data):
        return super().train_step(data)


def with_own_step(model, loss, **compiled):
    own = Unchanged(model.layers)
    own.compile(keras.optimizers.SGD(0.1), loss, **compiled)
    return own


def masked(tokens, probabilities):
    valid = ops.cast(tokens != 0, "float32")
    return ops.sum(keras.losses.sparse_categorical_crossentropy(tokens, probabilities) * valid) / (
        ops.sum(valid) + 1e-9
    )


@pytest.mark.parametrize(
    "loss", quick_cases(["sparse_categorical_crossentropy", masked, lambda *pair: ops.sqrt(masked(*pair))], 0)
)
def test_an_unchanged_step_with_a_masked_loss_matches_keras(loss):
    assert_like_keras(lambda: with_own_step(tagger(), loss), TOKENS, TOKENS)


@pytest.mark.slow
def test_an_unchanged_step_with_dice_and_a_scaled_loss_matches_keras():
    def build():
        model = with_own_step(regressor(layers.Activation("sigmoid")), "dice")
        model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.01)), "dice")
        return model

    assert_like_keras(build, X, np.abs(VALUES) + 2)


def contrastive(y, predicted):
    similarities = predicted @ ops.transpose(y)
    return ops.mean(ops.logsumexp(similarities, 1) - tf.linalg.diag_part(similarities))


def clipped(gradients):
    return tf.clip_by_global_norm(gradients, 0.1)[0]


@pytest.mark.parametrize(
    ("loss_of", "change", "rounds"),
    quick_cases(
        [
            (contrastive, list, 1),
            (lambda y, predicted: ops.sum((y - predicted) ** 2) / 16, list, 0),
            (lambda y, predicted: ops.mean((y - predicted) ** 2), clipped, 1),
        ],
        0,
    ),
    ids=["compares examples", "sums", "clips"],
)
def test_a_step_that_is_no_mean_over_rows_matches_keras(loss_of, change, rounds):
    class Own(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = loss_of(data[1], self(data[0]))
            self.optimizer.apply(change(tape.gradient(loss, self.trainable_weights)), self.trainable_weights)
            return {"own": loss}

    def build():
        model = Own(regressor().layers)
        model.compile("sgd")
        return model

    model, _ = assert_like_keras(build, X, VALUES)
    assert step_of(model).rounds == rounds


@pytest.mark.slow
def test_an_unchanged_step_with_a_summed_loss_matches_keras():
    assert_like_keras(lambda: with_own_step(regressor(), keras.losses.MeanSquaredError("sum")), X / 9, VALUES / 9)


@pytest.mark.parametrize("virtual_nodes", [1, 2])
def test_a_metric_that_does_more_than_add_is_refused_with_its_line(virtual_nodes):
    metric = keras.metrics.Sum(name="decaying")

    def step(batch):
        metric.total.assign(0.9 * metric.total + ops.sum(batch))

    line = step.__code__.co_firstlineno + 1
    with pytest.raises(FatalError, match=rf"decaying/total does not keep a sum.*test_custom_steps.py:{line}\)"):
        vf.train(step, X, state=[regressor(), metric], virtual_nodes=virtual_nodes)


def test_a_metric_outside_the_state_is_refused():
    stray = keras.metrics.Mean()
    with pytest.raises(FatalError, match="list it in the state"):
        vf.train(lambda batch: stray.update_state(batch), X, state=[regressor()])
