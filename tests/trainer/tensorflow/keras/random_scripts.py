"""Seeded training scripts, made of operations that treat rows separately and of others that cross them.

`python -m tests.trainer.tensorflow.keras.random_scripts COUNT [FIRST]` compares that many with `model.fit`.
"""

import gc
import random
import sys
import traceback
from collections import Counter

import keras
import numpy as np
import tensorflow as tf
from keras import layers, losses, metrics, ops

import virtualflow as vf
from tests.trainer.tensorflow.keras.parity import step_of, twins
from virtualflow.core.errors import FatalError

STEPS, WIDTH = 3, 4


def rows(x):
    return ops.cast(ops.shape(x)[0], x.dtype)


def flat(x):
    return ops.reshape(x, (ops.shape(x)[0], -1))


def time_major(function):
    return lambda x: ops.transpose(function(ops.transpose(x, (1, 0, 2))), (1, 0, 2))


def merged(function):
    return lambda x: ops.reshape(function(ops.reshape(x, (-1, WIDTH))), (-1, STEPS, WIDTH))


def attending(x):
    return ops.reshape(ops.softmax(flat(x) @ ops.transpose(flat(x))) @ flat(x), ops.shape(x))


def doubled(x):
    return sum(ops.split(ops.tanh(ops.concatenate([x, 2 * x])), 2))


def along_any_axis(chance):
    """The same operation keeps rows apart or mixes them, as its axis falls."""
    axis = chance.choice([0, 1, -1, -2, -3 if chance.random() < 0.5 else 1])
    function = chance.choice(
        [
            lambda x, axis: x - ops.mean(x, axis, keepdims=True),
            lambda x, axis: x * ops.tanh(ops.sum(x, axis, keepdims=True) / 4),
            lambda x, axis: x - ops.max(x, axis, keepdims=True) / 2,
            lambda x, axis: x / ops.sqrt(ops.var(x, axis, keepdims=True) + 1),
            lambda x, axis: ops.softmax(x, axis),
            lambda x, axis: ops.cumsum(x, axis) / 4,
            lambda x, axis: x + ops.flip(x, axis) / 2,
            lambda x, axis: x * ops.roll(x, 1, axis),
            lambda x, axis: x + ops.take(x, [0], axis),
            lambda x, axis: x + ops.expand_dims(ops.logsumexp(x, axis), axis) / 4,
        ]
    )
    wrap = chance.choice([lambda function: function, time_major, merged])
    return wrap(lambda x: function(x, max(axis, -len(x.shape))))


def on_activations(chance):
    fixed = [
        *(ops.tanh, attending, doubled),
        lambda x: x * 8 / (rows(x) + 4),
        lambda x: x + ops.cast(ops.arange(ops.shape(x)[0]), x.dtype)[:, None, None] / 16,
        lambda x: x + x[:1] * x[:, -1:],
        lambda x: x + ops.einsum("btc,btd->cd", x, x)[0] / 16,
        lambda x: ops.einsum("btc,bsc->bts", x, x) @ x / 8,
        lambda x: ops.cond(ops.sum(x) > 0.37, lambda: x, lambda: x / 2),  # A normalized sum is 0, but for rounding.
        lambda x: tf.map_fn(lambda row: row - tf.reduce_mean(row), x),
    ]
    return chance.choice(fixed) if chance.random() < 0.4 else along_any_axis(chance)


def reduction(chance):
    """Makes one number of values for each row and step, and of a mask of them."""
    return chance.choice(
        [
            lambda values, known: ops.mean(values),
            lambda values, known: ops.sum(values) / 32,
            lambda values, known: ops.sum(values) / rows(values) + 1,
            lambda values, known: ops.divide_no_nan(ops.sum(values * known), ops.sum(known)),
            lambda values, known: ops.sum(values * known) / (ops.sum(known) + 1),
            lambda values, known: ops.sum(values * known) / ops.maximum(ops.sum(known), 1),
            lambda values, known: ops.mean(values * known) / (ops.mean(known) + 0.1),
            lambda values, known: ops.mean(ops.sum(values * known, 0) / (ops.sum(known, 0) + 1)),
            lambda values, known: tf.reduce_mean(tf.boolean_mask(values, known > 0)),
            lambda values, known: ops.sqrt(ops.mean(values) + 0.1),
            lambda values, known: 1 - (2 * ops.sum(values * known) + 1) / (ops.sum(values) + ops.sum(known) + 1),
            lambda values, known: ops.sum(ops.mean(values, 0) * ops.mean(known, 0)),
            lambda values, known: ops.mean(values) + ops.sum(values) / 64,
            lambda values, known: ops.max(values) / 4,
            lambda values, known: ops.mean(ops.logsumexp(values @ ops.transpose(known), 1)) / 4,
        ]
    )


def of_predictions(chance, takes_mask=False):
    """A loss or a metric. A target of -1 is missing. Keras cannot mask a metric that is one number."""
    inner, reduce = on_activations(chance) if chance.random() < 0.3 else ops.tanh, reduction(chance)
    by_rows = chance.random() < 0.3

    def function(y_true, y_pred):
        values = ops.mean((inner(y_pred) - y_true) ** 2, -1)
        result = values if by_rows else reduce(values, ops.cast(y_true[..., 0] != -1, values.dtype))
        return ops.broadcast_to(result, ops.shape(values)) if takes_mask else result

    return function


class Applying(layers.Layer):
    """It may also add a loss, and keep a statistic of its rows that later steps use."""

    def __init__(self, chance):
        super().__init__()
        self.supports_masking = True
        self.function = on_activations(chance)
        self.penalty, self.statistic = (reduction(chance) if chance.random() < 0.3 else None for _ in range(2))
        self.state = self.add_weight(initializer="zeros", trainable=False)

    def compute_output_shape(self, shape):
        return shape

    def call(self, x, training=False):
        values = ops.mean(x**2, -1)
        known = ops.cast(ops.arange(STEPS) == 0, x.dtype) + ops.cast(x[..., 0] > 0.05, x.dtype)
        if self.penalty:
            self.add_loss(0.1 * self.penalty(values, known))
        result = tf.ensure_shape(self.function(x), [None, STEPS, WIDTH]) + self.state / 8
        if self.statistic and training:
            self.state.assign(0.5 * self.state + ops.tanh(self.statistic(values, known)))
        return result


class OwnLoss(keras.Sequential):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return self.outer(super().compute_loss(x, y, y_pred, sample_weight, training))


class OwnStep(keras.Sequential):
    def train_step(self, data):
        x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
        with tf.GradientTape() as tape:
            y_pred = self(x, training=True)
            loss = self.outer(self.compute_loss(x, y, y_pred, weights))
        gradients = tape.gradient(loss, self.trainable_weights)
        self.optimizer.apply(self.change(gradients), self.trainable_weights)
        return self.compute_metrics(x, y, y_pred, weights) | {"own": loss}


def model_of(chance):
    makers = [
        *[lambda: Applying(chance)] * 5,
        lambda: layers.Dense(WIDTH, "tanh", kernel_regularizer="l2", activity_regularizer="l2"),
        lambda: layers.LayerNormalization(epsilon=0.1),
        lambda: layers.BatchNormalization(epsilon=0.1, synchronized=chance.random() < 0.5),
        lambda: layers.SimpleRNN(WIDTH, return_sequences=True),
    ]
    first = [layers.Masking()] * (chance.random() < 0.5) + [layers.Dense(WIDTH, "tanh")]
    hidden = [chance.choice(makers)() for _ in range(chance.randint(0, 3))]
    kind = chance.choice([keras.Sequential, keras.Sequential, OwnLoss, OwnStep])
    model = kind([keras.Input([STEPS, WIDTH]), *first, *hidden, layers.Dense(WIDTH)])
    model.outer = chance.choice([lambda loss: loss, lambda loss: 2 * loss + 1, ops.softplus])
    model.change = chance.choice([list, list, lambda gradients: tf.clip_by_global_norm(gradients, 0.3)[0]])
    if chance.random() < 0.4:
        loss = losses.Huber(reduction=chance.choice(["sum_over_batch_size", "mean_with_sample_weight", "sum"]))
    else:
        loss = of_predictions(chance)
    measures = [
        metrics.MeanMetricWrapper(of_predictions(chance, takes_mask=len(first) > 1), name="function"),
        chance.choice([metrics.RootMeanSquaredError, metrics.MeanAbsoluteError])(name="error"),
    ]
    model.compile(keras.optimizers.SGD(0.02, 0.5), loss, metrics=measures[:1], weighted_metrics=measures[1:])
    return model


def data_of(chance):
    """The first batch has no padding and no missing target, and the last is short."""
    numbers, size = np.random.default_rng(chance.getrandbits(32)), chance.choice([6, 9, 12])
    count = 2 * size + chance.randint(1, size)
    x, y = numbers.normal(size=(2, count, STEPS, WIDTH)).astype("float32")
    is_later = np.arange(count)[:, None] >= size
    x[is_later & (np.arange(STEPS) >= numbers.integers(1, STEPS + 1, (count, 1)))] = 0
    y[is_later & (numbers.random((count, STEPS)) < 0.6) & (np.arange(count)[:, None] % size > 0)] = -1
    weights = [np.where(is_later, numbers.uniform(0, 2, (count, STEPS)), 1).astype("float32")] * (chance.random() < 0.4)
    return tf.data.Dataset.from_tensor_slices((x, y, *weights)).batch(size)


def outcome(seed):
    """One of equal, equal on one node, refused and wrong."""
    chance = random.Random(f"data {seed}")
    data, virtual_nodes = data_of(chance), chance.choice([2, 3, 4, 6])
    options = {"shuffle": False, "verbose": 0, "validation_data": data if chance.random() < 0.25 else None}
    theirs, ours = twins(lambda: model_of(random.Random(seed)))
    expected = theirs.fit(data, **options).history
    try:
        history = vf.fit(ours, data, virtual_nodes=virtual_nodes, **options).history
    except FatalError:
        return "refused"
    if history.keys() != expected.keys():
        return "wrong"
    pairs = [
        *zip(ours.get_weights(), theirs.get_weights(), strict=True),
        *((history[k], expected[k]) for k in expected),
    ]
    if not all(np.allclose(left, right, rtol=1e-3, atol=1e-5) for left, right in pairs):
        return "wrong"
    return "equal" if step_of(ours).divided else "equal on one node"


def main(count, first=0):
    counts = Counter()
    for seed in range(first, first + count):
        vf.init()
        try:
            found = outcome(seed)
        except Exception:
            traceback.print_exc()
            found = "failed"
        counts[found] += 1
        print(f"seed {seed}: {found}; so far {dict(counts)}", flush=True)
        keras.backend.clear_session()
        gc.freeze()  # Scanning what TensorFlow keeps would take a good part of the time.
    return bool(counts["wrong"] or counts["failed"])


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
