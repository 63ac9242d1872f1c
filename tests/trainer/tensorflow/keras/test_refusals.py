"""Models and arguments that cannot work are refused with a message that names the cause."""

import keras
import pytest
import tensorflow as tf
from keras import layers, ops

import virtualflow as vf
from tests.trainer.tensorflow.keras.parity import VALUES, X, regressor
from virtualflow.core import runtime
from virtualflow.core.errors import FatalError


class Calls(layers.Layer):
    def __init__(self, function, **weight):
        super().__init__()
        self.function = function
        self.state = self.add_weight(initializer="zeros", trainable=False, **weight)

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        return x + 0 * ops.cast(self.function(self, x), x.dtype)


class Largest(keras.Metric):
    def __init__(self):
        super().__init__(name="largest")
        self.value = self.add_variable((), "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.value.assign(ops.maximum(self.value, ops.max(ops.abs(y_pred))))

    def result(self):
        return self.value


class OwnFit(keras.Sequential):
    def fit(self, x, y):
        return super().fit(2 * x, y)


def stateful():
    model = keras.Sequential([keras.Input([5], 4), layers.Reshape([5, 1]), layers.GRU(2, stateful=True)])
    model.compile("sgd", "mse")
    return model


@tf.function
def branching(x):
    return tf.random.normal([]) if tf.reduce_sum(x) > 0 else 0.0


def generator_in_model():
    generator = tf.random.Generator.from_seed(1)
    return regressor(Calls(lambda _, x: generator.normal([])))


def in_float8():
    model = regressor()
    model.quantize("float8")
    return model


REFUSED = {
    "float8": in_float8,
    r"tf\.random\.normal.*branches on a tensor": lambda: regressor(Calls(lambda _, x: branching(x))),
    r"tf\.random\.Generator.*functions of tf\.random": generator_in_model,
    r"largest/.* does not keep a sum.*Maximum, from test_refusals.py": lambda: regressor(metrics=[Largest()]),
    r"overrides fit\(\)": OwnFit,
    "stateful=True": stateful,
    "run_eagerly": lambda: regressor(run_eagerly=True),
    "not compiled": lambda: keras.Sequential([layers.Dense(2)]),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_model_that_cannot_work_is_refused_before_the_first_step(message):
    with pytest.raises(FatalError, match=message):
        vf.fit(REFUSED[message](), X, VALUES, virtual_nodes=2)
    assert runtime.current().calls == 0


def test_backup_and_restore_is_left_to_the_job(tmp_path, capfd):
    backup = keras.callbacks.BackupAndRestore(tmp_path / "backup", delete_checkpoint=False)
    assert vf.fit(regressor(), X, VALUES, epochs=2, callbacks=[backup], verbose=0).epoch == [0, 1]
    assert not list(tmp_path.iterdir())
    assert "this run keeps no checkpoints" in "".join(capfd.readouterr())


def test_a_callback_may_not_compile_with_what_a_newcomer_could_not_make():
    model = regressor()
    again = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: model.compile("adam", lambda y, predicted: (y - predicted) ** 2)
    )
    with pytest.raises(FatalError, match=r"compiled the model again, with something that .* could not make"):
        vf.fit(model, X, VALUES, epochs=2, callbacks=[again], verbose=0)


@pytest.mark.parametrize("aggregations", [("sum", "only_first_replica"), ("none", "sum")])
def test_state_changes_as_on_the_whole_batch_whatever_its_aggregation(aggregations):
    rows = Calls(lambda layer, x: layer.state.assign_add(ops.shape(x)[0]), dtype="int32", aggregation=aggregations[0])
    steps = Calls(lambda layer, x: layer.state.assign_add(1), dtype="int32", aggregation=aggregations[1])
    vf.fit(regressor(rows, steps), X, VALUES, batch_size=16, virtual_nodes=6, verbose=0)
    assert (rows.state.numpy(), steps.state.numpy()) == (35, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"virtual_nodes": 4}, "virtual_nodes=4, but the job has virtualNodes: 8"),
        ({"virtual_nodes": 4097}, "virtual_nodes is 4097, and the most is 4096"),
        ({"batch_size": 32}, "batch_size=32, but the job has globalBatchSize: 16"),
        ({"x": tf.data.Dataset.from_tensor_slices((X, VALUES)).batch(8), "y": None}, "8.*globalBatchSize: 16"),
        ({"x": tf.data.Dataset.from_tensor_slices((X, VALUES)).repeat().batch(16), "y": None}, "steps_per_epoch"),
        ({"steps_per_epoch": 0}, "steps_per_epoch is 0"),
        ({"stages": 9}, "stages is 9"),
        ({"y": VALUES[:3]}, r"\[35, 3\] rows"),
        ({"x": X.tolist()}, "must be arrays"),
    ],
)
def test_arguments_that_cannot_work_are_refused(options, message):
    runtime.current().virtual_nodes, runtime.current().global_batch_size = 8, 16
    with pytest.raises(FatalError, match=message):
        vf.fit(regressor(), **{"x": X, "y": VALUES} | options)
