"""`tf.random` in a model, as a function of the seed, the step and the virtual node."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import virtualflow as vf
from tests.trainer.tensorflow.keras.one_process_faults import Flaky, Relay, run_in
from tests.trainer.tensorflow.keras.parity import VALUES, X, regressor
from virtualflow.core.group.solo_group import SoloGroup

N = 500


def crop_corner():
    return tf.image.sample_distorted_bounding_box(
        [9, 9, 1], tf.zeros([1, 0, 4]), 1, use_image_if_no_bounding_boxes=True
    )


DRAWS = {
    "uniform": lambda: tf.random.uniform([N], 2, 4),
    "integers": lambda: tf.random.uniform([N], 2, 9, tf.int64),
    "normal": lambda: tf.random.normal([N], 1, 2),
    "truncated": lambda: tf.random.truncated_normal([N]),
    "gamma": lambda: tf.random.gamma([N // 2], [2.0, 3.0]),
    "poisson": lambda: tf.random.poisson([N // 2], [2.0, 3.0]),
    "categorical": lambda: tf.random.categorical([[0.0, 1.0, 2.0]], N),
    "shuffle": lambda: tf.random.shuffle(tf.range(N)),
    "dropout": lambda: tf.nn.dropout(tf.ones([N]), 0.3),
    "flip": lambda: tf.image.random_flip_left_right(tf.tile([[[[0.0], [1.0]]]], [N, 1, 1, 1]))[:, 0, 0, 0],
    "loop": lambda: tf.map_fn(lambda _: tf.random.normal([]), tf.zeros([N])),
    "Keras in a loop": lambda: tf.map_fn(lambda _: keras.random.normal([]), tf.zeros([N])),
    "crop in a loop": lambda: tf.map_fn(lambda _: crop_corner()[0][0], tf.range(N)),
}


class Drawing(keras.Model):
    def __init__(self, draws):
        super().__init__()
        self.draws = lambda: {name: tf.cast(tf.reshape(draw(), [1, -1]), tf.float32) for name, draw in draws.items()}

    def call(self, x):
        return {name: 0 * x[:, :1] + drawn for name, drawn in self.draws().items()}


def test_each_kind_of_draw_keeps_its_distribution_and_differs_by_step_and_node():
    drawn = vf.predict(Drawing(DRAWS), X[:8], batch_size=2, virtual_nodes=2, verbose=0)
    for name, draw in DRAWS.items():
        stock = tf.function(draw, autograph=False) if "loop" in name else draw  # An eager loop is slow.
        theirs = np.concatenate([tf.cast(tf.reshape(stock(), [-1]), tf.float32) for _ in range(2)])
        assert drawn[name].shape == (8, N), name
        assert len({row.tobytes() for row in drawn[name]}) == 8, name
        assert abs(drawn[name].mean() - theirs.mean()) < 0.15 * theirs.std(), name
        assert drawn[name].std(axis=1).mean() == pytest.approx(theirs.std(), rel=0.15), name


def test_draws_are_alike_exactly_if_their_seeds_are():
    seeds = {"image": 7, "mask": 7, "other": 8, "unseeded": None, "unseeded too": None}
    draws = {name: lambda seed=seed: tf.random.uniform([4], seed=seed) for name, seed in seeds.items()}
    drawn = vf.predict(Drawing(draws), X[:1], verbose=0)
    np.testing.assert_array_equal(drawn["image"], drawn["mask"])
    assert len({row.tobytes() for row in drawn.values()}) == 4


def test_the_bits_survive_interruptions_and_a_replaced_worker_and_follow_the_seed():
    def script(seed=None):
        model = regressor(layers.Lambda(lambda x: tf.nn.dropout(x, 0.5) + tf.random.normal(tf.shape(x))))
        vf.fit(model, X, VALUES, batch_size=16, epochs=2, shuffle=False, virtual_nodes=4, seed=seed, verbose=0)
        return vf.digest(model)

    digest = run_in(SoloGroup, script)
    assert digest == run_in(Flaky, script) == Relay(2)(script)
    assert digest != run_in(SoloGroup, lambda: script(seed=1))
