import pytest
import tensorflow as tf

from virtualflow.backends.tensorflow.internals.tf_sums import fix_order_of_sums


def through_a_tape(a, b, c):
    x = tf.ones_like(a)
    with tf.GradientTape() as tape:
        tape.watch(x)
        uses = [tf.identity(x) for _ in range(3)]
    return tape.gradient(uses[::-1], x, [a, b, c])


@pytest.mark.parametrize("add", [lambda *each: tf.add_n(each), lambda a, b, c: a + b + c, through_a_tape])
def test_a_sum_does_not_depend_on_which_of_its_terms_are_still_in_use(add):
    def sums():
        def compute(in_use, *given):
            terms = [tf.abs(each) * sign for each, sign in zip(given, (1.0, -1.0, 2.0), strict=True)]
            return add(*terms), [terms[index] for index in in_use]

        given = [tf.fill([9], size) for size in (1e8, 1e8, 0.5)]
        return {float(tf.function(compute)(in_use, *given)[0][0]) for in_use in ((), (0,), (0, 1), (1, 2))}

    fix_order_of_sums(False)
    try:
        assert sums() == {0, 1}, "TensorFlow no longer needs this"
    finally:
        fix_order_of_sums(True)
    assert len(sums()) == 1
