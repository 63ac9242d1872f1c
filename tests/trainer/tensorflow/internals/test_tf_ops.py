import keras
import numpy as np
import tensorflow as tf

from virtualflow.backends.tensorflow.internals import tf_ops


def test_the_barrier_reaches_xla_and_keeps_the_value():
    function, x = tf.function(tf_ops.optimization_barrier, jit_compile=True, autograph=False), tf.constant([1.0, 2.0])
    assert "opt-barrier" in function.experimental_get_compiler_ir(x)(stage="hlo")
    assert function(x).numpy().tolist() == [1, 2]


def test_keras_computes_sparse_cross_entropy_through_the_replacement_on_a_matrix():
    shapes = []

    def replacement(logits, labels, name=None):
        shapes.append((logits.shape, labels.shape))
        return tf.cast(labels, logits.dtype)

    labels = tf.constant([[0, 1, 2], [3, 2, 1]])
    with tf_ops.sparse_cross_entropy_replaced(replacement):
        losses = keras.losses.sparse_categorical_crossentropy(labels, tf.zeros([2, 3, 4]), from_logits=True)
    assert shapes == [((6, 4), (6,))]
    np.testing.assert_array_equal(losses, labels)


def test_the_gradient_of_max_pooling_goes_through_the_wrapper_with_its_strings_as_bytes():
    seen = []

    def wrapper(max_pool_grad, inputs, outputs, upstream, ksize, strides, padding, **options):
        seen.append((list(ksize), list(strides), padding, options["data_format"]))
        return 2 * max_pool_grad(inputs, outputs, upstream, ksize, strides, padding, **options)

    @tf.function(autograph=False)
    def gradient(x):
        return tf.gradients(keras.layers.MaxPooling2D(2, 1)(x), x)[0]

    with tf_ops.max_pool_gradient_wrapped(wrapper):
        result = gradient(tf.reshape(tf.range(4.0), [1, 2, 2, 1]))
    assert seen == [([1, 2, 2, 1], [1, 1, 1, 1], b"VALID", b"NHWC")]
    assert result.numpy().ravel().tolist() == [0, 0, 0, 2]


def test_the_gradient_of_a_matrix_product_goes_through_the_wrapper_and_says_which_it_is():
    seen = []

    def wrapper(mat_mul, a, b, **options):
        if options.get("grad_a"):
            seen.append((tuple(b.shape), options["transpose_b"]))
        return mat_mul(a, b, **options)

    @tf.function(autograph=False)
    def gradient(x):
        return tf.gradients(tf.matmul(x, tf.ones([2, 3])), x)[0]

    with tf_ops.matrix_product_wrapped(wrapper):
        assert gradient(tf.ones([1, 2])).numpy().tolist() == [[3, 3]]
    assert seen == [((2, 3), True)]


def test_the_gradients_of_a_batched_product_go_through_the_wrapper_and_say_which_they_are():
    seen = set()

    def wrapper(batch_mat_mul, x, y, **options):
        seen.add(tuple(name for name in ("adj_x", "adj_y", "grad_x", "grad_y") if options.get(name)))
        return batch_mat_mul(x, y, **options)

    with tf_ops.batched_product_wrapped(wrapper):
        tf.function(lambda x: tf.gradients(x @ x, x), autograph=False).get_concrete_function(tf.ones([2, 3, 3]))
    assert seen == {(), ("adj_y", "grad_x"), ("adj_x", "grad_y")}
