import tensorflow as tf

from virtualflow.backends.tensorflow.internals import tf_random
from virtualflow.backends.tensorflow.step.functions.graphs import hidden_randomness
from virtualflow.backends.tensorflow.step.node.stateless_draws import STATELESS


def test_every_random_function_is_offered_with_its_own_seed_and_has_a_stateless_form():
    offered = []

    def draw(kind, op_seed, arguments):
        offered.append((kind, op_seed))
        return STATELESS[kind](seed=tf.constant([1, 2]), **arguments)

    def draws():
        with tf_random.random_operations_offered(draw):
            return [
                tf.nn.dropout(tf.ones([2]), 0.5, seed=77),
                tf.random.uniform([], 0, 9, tf.int32),
                tf.random.normal([]),
                tf.random.truncated_normal([]),
                tf.random.shuffle([1, 2]),
                tf.random.categorical([[0.0]], 1),
                tf.random.gamma([], 1.0),
                tf.random.poisson([], 1.0),
                tf.image.sample_distorted_bounding_box([9, 9, 1], [[[0.0, 0, 1, 1]]], seed=5)[0],
            ]

    tf.random.set_seed(0)
    traced = tf.function(draws, autograph=False).get_concrete_function()
    assert offered == list(zip(STATELESS, [77, *[None] * 7, 5], strict=True))
    assert hidden_randomness(traced.graph) is None and len(traced()) == 9
