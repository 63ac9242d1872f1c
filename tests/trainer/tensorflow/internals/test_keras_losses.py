import keras
import numpy as np
import pytest
import tensorflow as tf

from virtualflow.backends.tensorflow.internals import keras_losses

ZEROS, THREES = (tf.zeros([2, 1]),) * 2, (tf.fill([2, 1], 3.0),) * 2


@pytest.fixture
def two_outputs():
    inputs = keras.Input([1])
    model = keras.Model(inputs, [keras.layers.Dense(1, name=name)(inputs) for name in "ab"])
    model.compile(loss=["mse", "mae"], loss_weights=[1, 10])
    return model


def test_the_compiled_loss_adds_up_the_outputs_and_lists_them_after_its_first_call(two_outputs):
    compiled = keras_losses.compiled_loss(two_outputs)
    assert not keras_losses.output_losses(two_outputs)
    assert compiled(list(ZEROS), list(THREES), None) == 9 + 10 * 3
    outputs = keras_losses.output_losses(two_outputs)
    assert [(keras_losses.wrapped_function(output.loss), output.loss_weights) for output in outputs] == [
        (keras.losses.mean_squared_error, 1),
        (keras.losses.mean_absolute_error, 10),
    ]
    assert [metric.name for metric in compiled.metrics] == ["a_loss", "b_loss"]


def test_a_model_compiled_without_a_loss_has_none():
    model = keras.Sequential()
    model.compile()
    assert (keras_losses.compiled_loss(model), keras_losses.output_losses(model)) == (None, ())


def test_each_outputs_loss_is_wrapped_before_its_weight_applies_whether_or_not_it_is_built(two_outputs):
    compiled = keras_losses.compiled_loss(two_outputs)
    for _ in ("not built", "built"):
        with keras_losses.output_losses_wrapped(two_outputs, lambda loss, *arguments: loss(*arguments) + 1):
            assert compiled(list(ZEROS), list(THREES), None) == 10 + 10 * 4
        assert compiled(list(ZEROS), list(THREES), None) == 9 + 10 * 3


def test_training_is_passed_only_to_a_compute_loss_that_takes_it():
    class Takes(keras.Model):
        def compute_loss(self, x, y, y_pred, sample_weight, training):
            return training

    class Lacks(keras.Model):
        def compute_loss(self, x, y, y_pred, sample_weight):
            return sample_weight

    assert [keras_losses.compute_loss(kind(), 1, 2, 3, 4, False) for kind in (Takes, Lacks)] == [False, 4]


def test_a_loss_computes_its_values_once_and_divides_by_the_sum_of_the_masked_weights():
    loss = keras.losses.MeanAbsoluteError(reduction="mean_with_sample_weight")
    y_pred, weights, mask = tf.constant([[1.0], [2], [4]]), tf.constant([1.0, 3, 5]), tf.constant([True, True, False])
    y_pred._keras_mask = mask
    seen = []
    with keras_losses.unreduced_values_observed(loss, seen.append):
        value = loss(tf.zeros([3, 1]), y_pred, weights)
    masked = keras_losses.masked_weights(weights, mask, tf.float32, loss.reduction).numpy()
    assert np.array(seen).tolist() == [[1, 2, 4]]
    assert masked[2] == 0 and float(value) == pytest.approx(masked @ [1, 2, 4] / masked.sum())


def test_a_metrics_function_is_found_too():
    def mine(y_true, y_pred):
        return y_pred

    assert keras_losses.wrapped_function(keras.metrics.MeanMetricWrapper(mine)) is mine
    assert keras_losses.wrapped_function(keras.metrics.Mean()) is None
