import tensorflow as tf

from virtualflow.backends.tensorflow.internals import tf_tapes


def test_a_tape_watches_what_follows_from_its_sources_and_takes_a_given_gradient():
    x, other = tf.constant(2.0), tf.constant(5.0)
    with tf.GradientTape() as tape:
        tape.watch(x)
        result = tf_tapes.with_gradient(x, lambda: x * x, lambda upstream: 7 * upstream)
        assert list(map(tf_tapes.is_watched, (result, other, tf.stop_gradient(x)))) == [True, False, False]
    assert (float(result), float(tape.gradient(result, x))) == (4, 7)


def test_gradients_are_wrapped_only_in_the_given_graph():
    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            square = x * x
        return tape.gradient(square, x)

    @tf.function(autograph=False)
    def both(x):
        with tf_tapes.tape_methods_wrapped(x.graph, gradient=lambda method, *arguments: -method(*arguments)):
            return gradient(x), tf.function(gradient, autograph=False)(x)

    assert list(map(float, both(tf.constant(3.0)))) == [-6, 6]


def test_a_custom_gradients_backward_pass_is_seen_with_its_operations():
    @tf.custom_gradient
    def reverse(x):
        return tf.identity(x), lambda upstream: tf.negative(upstream)

    @tf.function(autograph=False)
    def gradient(x):
        with tf_tapes.custom_gradients_observed(x.graph, lambda: seen.append), tf.GradientTape() as tape:
            tape.watch(x)
            result = reverse(x)
        assert tf_tapes.has_custom_gradient(result.op) and not tf_tapes.has_custom_gradient(x.op)
        return tape.gradient(result, x)

    seen = []
    assert float(gradient(tf.constant(3.0))) == -1
    assert [[op.type for op in each.operations] for each in seen] == [["Neg"]]
