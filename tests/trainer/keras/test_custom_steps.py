import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import virtualflow as vf
from tests.trainer.keras.lives import Flaky, Relay, run_in
from tests.trainer.keras.parity import (
    TOKENS,
    VALUES,
    X,
    assert_like_keras,
    assert_same_weights,
    regressor,
    tagger,
    twins,
)
from virtualflow.errors import FatalError
from virtualflow.worker.solo_group import SoloGroup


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


def test_a_gan_with_two_optimizers_matches_keras(capfd):
    assert_like_keras(Gan, X, VALUES)
    assert "couples" not in "".join(capfd.readouterr())


def test_a_gan_keeps_its_bits_through_interruptions_between_its_updates_and_a_replaced_worker():
    def script():
        model = Gan(noisy=True)
        history = vf.fit(model, X, VALUES, batch_size=16, epochs=2, virtual_nodes=4, verbose=0)
        return vf.digest(model), history.history

    before = Flaky.interruptions
    assert run_in(SoloGroup, script) == run_in(Flaky, script) == Relay(2)(script)
    assert Flaky.interruptions - before == 6 * 3 + 2


def own_step(model, summed=False, clipped=False):
    def step(batch):
        tokens, targets = batch
        with tf.GradientTape() as tape:
            valid = ops.cast(tokens != 0, "float32")
            loss = ops.sum(keras.losses.sparse_categorical_crossentropy(targets, model(tokens)) * valid) / ops.sum(
                valid
            )
            loss = loss * ops.sum(valid) if summed else loss
        gradients = tape.gradient(loss, model.trainable_weights)
        gradients = tf.clip_by_global_norm(gradients, 1.0)[0] if clipped else gradients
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


@pytest.mark.parametrize("loss", ["sparse_categorical_crossentropy", masked, lambda *pair: ops.sqrt(masked(*pair))])
def test_an_unchanged_step_with_a_masked_loss_matches_keras(loss):
    assert_like_keras(lambda: with_own_step(tagger(), loss), TOKENS, TOKENS)


def test_an_unchanged_step_with_dice_and_a_scaled_loss_matches_keras():
    def build():
        model = with_own_step(regressor(layers.Activation("sigmoid")), "dice")
        model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.01)), "dice")
        return model

    assert_like_keras(build, X, np.abs(VALUES) + 2)


@pytest.mark.parametrize("noise", [0, 0.2])
def test_a_step_that_compares_examples_is_warned_of(noise, capfd):
    model = regressor(layers.Dropout(noise))

    def step(batch):
        with tf.GradientTape() as tape:
            similarities = model(batch[0], training=True) @ ops.transpose(batch[1])
            loss = ops.mean(ops.logsumexp(similarities, 1) - tf.linalg.diag_part(similarities))
        model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    vf.train(step, X, VALUES, state=[model, model.optimizer], virtual_nodes=2, verbose=0)
    assert "couples the examples" in "".join(capfd.readouterr())


def test_steps_that_would_differ_from_the_whole_batchs_are_refused():
    with pytest.raises(FatalError, match="is summed"):
        vf.fit(with_own_step(regressor(), keras.losses.MeanSquaredError("sum")), X, VALUES, virtual_nodes=2)
    model = tagger()
    with pytest.raises(FatalError, match="global_clipnorm"):
        vf.train(own_step(model, clipped=True), TOKENS, TOKENS, state=[model])
    with pytest.raises(FatalError, match="seems to be a sum"):
        vf.train(own_step(model, summed=True), TOKENS, TOKENS, state=[model], virtual_nodes=2)
    stray = keras.metrics.Mean()
    with pytest.raises(FatalError, match="list it in the state"):
        vf.train(lambda batch: stray.update_state(batch), X, state=[regressor()])
