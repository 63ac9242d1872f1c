import tensorflow as tf

from virtualflow.backends.tensorflow.internals import tf_names


def traced(factor):
    def scaled(x):
        result = x * factor
        tf_names.name_by_contents(tf.compat.v1.get_default_graph())
        return result

    return tf.function(scaled, autograph=False, jit_compile=True).get_concrete_function(tf.TensorSpec([1, 7, 1]))


def test_functions_of_one_outline_are_numbered_among_themselves_and_keep_their_own_programs():
    doubled = traced(2.0)
    other = tf.function(lambda: 1, autograph=False).get_concrete_function()
    tripled = traced(3.0)

    stem, _, number = doubled.name.decode().rpartition("_")
    assert (number, tripled.name.decode()) == ("0", f"{stem}_1") and other.name.startswith(b"__inference_")
    assert [float(tf.reduce_max(each(tf.ones([1, 7, 1])))) for each in (doubled, tripled)] == [2, 3]
