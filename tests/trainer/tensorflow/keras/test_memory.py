"""A virtual node that does not fit its device gets an error that says what would."""

import keras
import pytest
import tensorflow as tf

import virtualflow as vf
from tests.trainer.tensorflow.keras.parity import CLASSES, X, classifier
from virtualflow.core.errors import FatalError

pytestmark = pytest.mark.slow  # With oneDNN, TensorFlow retries each allocation for ten seconds.
PER_NODE = {"whole_batch_loss": False, "verbose": 0}  # Else `Greedy` would count the rows of the whole batch.


class Greedy(keras.layers.Layer):
    """Given more than `most` rows, it asks the real allocator for more than any machine has."""

    def __init__(self, most):
        super().__init__()
        self.most = most

    def call(self, x):
        size = tf.where(tf.shape(x, tf.int64)[0] > self.most, tf.constant(2**50, tf.int64), 1)
        return x + 0 * tf.reduce_sum(tf.fill([size], tf.stop_gradient(x[0, 0])))


def test_a_virtual_node_that_does_not_fit_says_how_many_would():
    with pytest.raises(
        FatalError, match=r"of 16 example\(s\) does not fit.* Try 8 virtual nodes in place of 2"
    ) as error:
        vf.fit(classifier(Greedy(5)), X, CLASSES, batch_size=32, virtual_nodes=2, **PER_NODE)
    assert error.value.reason == "OutOfMemory" and "OOM when allocating" in str(error.value)
    assert vf.fit(classifier(Greedy(5)), X, CLASSES, batch_size=32, virtual_nodes=8, **PER_NODE).epoch == [0]


def test_if_one_example_does_not_fit_the_cure_is_stages():
    with pytest.raises(FatalError, match=r"Even one example does not.*stages"):
        vf.predict(classifier(Greedy(0)), X, batch_size=2, verbose=0)


def test_running_out_in_a_later_step_is_explained_too():
    batches = [(X[:rows], CLASSES[:rows]) for rows in (4, 4, 12)]
    with pytest.raises(FatalError, match="Try 4 virtual nodes in place of 2"):
        vf.fit(classifier(Greedy(5)), iter(batches), virtual_nodes=2, **PER_NODE)
