import tensorflow as tf

from virtualflow.compat import tf_tapes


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
