import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf

from virtualflow.backends.tensorflow.internals import keras_models


def test_layers_are_listed_once_in_the_order_that_fingerprints_rely_on():
    a, b, c = (keras.layers.Identity(name=name) for name in "abc")

    class Holder(keras.Model):
        def __init__(self, name, *held):
            super().__init__(name=name)
            self.held = list(held)

    model = Holder("model", a, Holder("inner", b, a), c)
    assert [layer.name for layer in keras_models.all_layers(model)] == ["model", "a", "inner", "b", "c"]
    assert keras_models.all_layers(model, include_self=False) == keras_models.all_layers(model)[1:]


def test_the_last_call_of_a_shared_layer_is_found():
    layer = keras.layers.Dense(2)
    assert keras_models.last_call(layer) is None
    layer(keras.Input([3]))
    layer(keras.Input([7, 3]))
    [inputs], [outputs] = keras_models.last_call(layer)
    assert (inputs.shape, outputs.shape) == ((None, 7, 3), (None, 7, 2))


def test_a_model_remembers_the_strategy_that_it_was_made_under(model):
    with tf.distribute.OneDeviceStrategy("CPU:0").scope():
        distributed = keras.Sequential()
        assert not keras_models.made_under_strategy(model)
    assert keras_models.made_under_strategy(distributed)


def test_training_is_passed_only_to_a_call_that_takes_it():
    class Takes(keras.Model):
        def call(self, x, training=False):
            return x + float(training)

    class Lacks(keras.Model):
        def call(self, x):
            return x

    assert [float(keras_models.forward(kind(), tf.zeros([]), True)) for kind in (Takes, Lacks)] == [1, 0]


def test_logs_become_what_evaluate_returns(model, rows):
    logs = model.evaluate(*rows, verbose=0, return_dict=True)
    assert keras_models.evaluation_result(model, dict(reversed(logs.items()))) == model.evaluate(*rows, verbose=0)


def test_predictions_of_unequal_shapes_become_ragged():
    assert keras_models.concat_predictions([tf.ones([1, 2]), tf.ones([1, 1])]).to_list() == [[1, 1], [1]]


@pytest.mark.parametrize(("role", "method"), [("train", "fit"), ("test", "evaluate"), ("predict", "predict")])
def test_keras_stops_at_each_roles_flag(role, method, model, rows):
    batches = []

    def stop(batch, logs):
        batches.append(keras_models.stop_flag(model, role))
        keras_models.set_stop_flag(model, role, True)

    callback = keras.callbacks.Callback()
    setattr(callback, f"on_{role}_batch_end", stop)
    getattr(model, method)(*rows[: 1 if role == "predict" else 2], batch_size=1, verbose=0, callbacks=[callback])
    assert batches == [False] and keras_models.stop_flag(model, role)


def test_a_wrapped_call_is_traced_by_each_kind_of_step_once_the_old_traces_are_forgotten(model, rows):
    traces = []
    steps = [lambda: model.train_on_batch(*rows), lambda: model.test_on_batch(*rows)]
    steps.append(lambda: model.predict_on_batch(rows[0]))

    def traced(step):
        traces.clear()
        with keras_models.call_wrapped(model.layers[0], lambda call, x, **_: traces.append(x) or call(x)):
            step()
        return bool(traces)

    assert list(map(traced, steps * 2)) == [True] * 3 + [False] * 3
    keras_models.forget_traced_steps(model)
    assert list(map(traced, steps)) == [True] * 3


def test_each_use_of_a_layer_can_be_wrapped_and_comes_with_its_mask():
    model = keras.Sequential([keras.layers.Masking(), keras.layers.GlobalAveragePooling1D()])
    model(x := tf.ones([1, 2, 3]))
    seen = []

    def note(layer, call, *arguments, **options):
        seen.append((layer, options.get("mask") is not None))
        return call(*arguments, **options)

    with keras_models.layer_calls_wrapped(note):
        model(x)
    model(x)
    seen = [each for each in seen if isinstance(each[0], keras.Layer)]
    assert seen == [(model, False), (model.layers[0], False), (model.layers[1], True)]


def test_keras_keeps_its_preprocessing_layers_in_one_package():
    class Own(keras.layers.Rescaling):
        pass

    layers = keras.layers.RandomFlip(), keras.layers.Hashing(2), keras.layers.Dense(1), Own(2)
    assert list(map(keras_models.preprocesses, layers)) == [True, True, False, False]


def test_an_operation_drops_a_mask_and_copying_brings_it_back():
    embedded = keras.layers.Embedding(3, 2, mask_zero=True)(tf.constant([[2, 0]]))
    copy = tf.identity(embedded)
    assert keras_models.mask_of(copy) is None
    keras_models.copy_mask(embedded, copy)
    assert keras_models.mask_of(copy).numpy().tolist() == [[True, False]]


def test_reads_of_weights_are_reported_but_not_building_or_preprocessing():
    reads = []
    keras_models.report_weight_reads(lambda: reads.append(tf.executing_eagerly()))
    model = keras.Sequential([keras.Input([3]), keras.Sequential([keras.layers.Dense(2)])])
    keras.layers.Normalization(mean=0, variance=1)(x := np.ones((1, 3), "float32"))
    assert reads == []

    model(x)
    model.get_weights()
    tf.function(lambda: model(x))()
    assert reads == [True, True, False]


def test_the_arguments_of_compile_are_kept_as_they_were_given():
    model, loss = keras.Sequential([keras.layers.Dense(1)]), keras.losses.Huber()
    model.compile("sgd", loss, metrics=["mae"])
    arguments = keras_models.compile_arguments(model)
    assert arguments.keys() == inspect.signature(model.compile).parameters.keys()
    assert (arguments["optimizer"], arguments["loss"], arguments["metrics"]) == (model.optimizer, loss, ["mae"])
