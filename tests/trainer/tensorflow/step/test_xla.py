"""The graphs that GPUs run, on the CPU, where their values can be seen."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, optimizers

import virtualflow as vf
from tests.harness.sampling import quick_cases
from tests.trainer.tensorflow.keras.one_process_faults import Relay, run_in
from tests.trainer.tensorflow.keras.parity import (
    CLASSES,
    TOKENS,
    X,
    assert_like_keras,
    classifier,
    noisy_classifier,
    step_of,
    tagger,
)
from virtualflow.backends.tensorflow import determinism, numerics
from virtualflow.backends.tensorflow.keras.tasks.fit_task import FitTask
from virtualflow.backends.tensorflow.keras.variables import Variables
from virtualflow.backends.tensorflow.step.functions import node_function, uploads
from virtualflow.backends.tensorflow.step.functions.substitutes import substituted
from virtualflow.backends.tensorflow.step.functions.xla import Compiler, call_compiled
from virtualflow.backends.tensorflow.step.update import gradients
from virtualflow.core.errors import FatalError
from virtualflow.core.executor import Executor
from virtualflow.core.group.solo_group import SoloGroup
from virtualflow.core.protocol.fingerprint import differences

IMAGES = np.random.default_rng(0).normal(size=(35, 7, 6, 2)).astype("float32")
FIT = {"virtual_nodes": 2, "batch_size": 16}


@pytest.fixture(autouse=True)
def compiling(fresh_runtime):
    vf.init(xla=True)


def compiled(model):
    """Returns whether XLA compiles each of the nodes' passes, and then whether it compiles the update."""
    return [*step_of(model).compiled, step_of(model).phases[0].apply.compiled]


@pytest.mark.slow
@pytest.mark.versions
def test_a_cnn_with_max_pooling_is_compiled_and_matches_keras():
    def build():
        stack = [layers.Conv2D(4, 2), layers.MaxPooling2D(), layers.Flatten(), layers.Dense(3, "softmax")]
        model = keras.Sequential([keras.Input(IMAGES.shape[1:]), *stack])
        model.compile(optimizers.AdamW(0.01, global_clipnorm=0.5), "sparse_categorical_crossentropy", metrics=["acc"])
        return model

    model, _ = assert_like_keras(build, IMAGES, CLASSES, validation_split=0.2, **FIT)
    assert compiled(model) == [True, True]
    np.testing.assert_allclose(vf.predict(model, IMAGES, verbose=0), model(IMAGES), atol=1e-6)


@pytest.mark.parametrize(
    ("window", "strides", "padding"),
    [(2, 2, "VALID"), (2, 2, "SAME"), (3, 2, "SAME"), (3, 1, "SAME"), (2, 3, "VALID"), ((1, 3), (1, 2), "VALID")],
)
def test_the_gradient_of_max_pooling_is_tensorflows_also_where_values_tie(window, strides, padding):
    images = tf.constant(IMAGES.round())

    def gradient(images):
        with tf.GradientTape() as tape:
            tape.watch(images)
            pooled = tf.nn.max_pool2d(images, window, strides, padding)
        return tape.gradient(pooled, images, tf.reshape(tf.range(tf.size(pooled), dtype="float32"), tf.shape(pooled)))

    with substituted(Compiler(xla=True)):
        ours = tf.function(gradient).get_concrete_function(tf.TensorSpec([None, *images.shape[1:]]))
    assert not any("MaxPoolGrad" in operation.type for operation in ours.graph.get_operations())
    np.testing.assert_array_equal(ours(images), gradient(images))


def test_a_label_that_is_no_class_gives_a_loss_of_nan():
    with substituted(Compiler(xla=True)):
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits([0, 2, -1], [[0.0, -np.inf]] * 3)
    np.testing.assert_array_equal(losses, [0, np.nan, np.nan])


@pytest.mark.slow
@pytest.mark.parametrize("large", [20, 10**6], ids=["rows", "dense"])
def test_an_embedding_with_repeated_tokens_matches_keras_under_sgd(monkeypatch, large):
    monkeypatch.setattr(gradients, "LARGE", large)
    model, _ = assert_like_keras(lambda: tagger(regularizer="l2"), TOKENS % 5, TOKENS[:, ::-1], **FIT)
    assert all(compiled(model))


@pytest.mark.parametrize("optimizer", quick_cases(["adam", "sgd"], 1))
def test_repeated_rows_give_what_merged_rows_give(monkeypatch, optimizer):
    monkeypatch.setattr(gradients, "LARGE", 20)

    def train(xla):
        vf.init(xla=xla)
        model = tagger()
        model.compile(optimizer, "sparse_categorical_crossentropy")
        before = Variables("table", model.weights).save()["values"][0]
        kept = before.copy()
        vf.fit(model, TOKENS, TOKENS, verbose=0, **FIT)
        assert np.array_equal(before, kept), "a snapshot was written to"
        return model.get_weights()[0]

    np.testing.assert_allclose(train(True), train(False), atol=1e-6)


class Picking(layers.Layer):
    def call(self, x):
        return tf.gather(x, [0, 0, 2], axis=1)


class Recurrent(layers.Layer):
    def build(self, shape):
        self.inner = layers.SimpleRNN(2)
        self.inner.build((*shape, 1))

    def call(self, x):
        return self.inner(x[..., None])


class Python(layers.Layer):
    def call(self, x):
        return x * tf.ensure_shape(tf.numpy_function(np.sign, [tf.stop_gradient(x)], x.dtype), x.shape)


@pytest.mark.parametrize(
    ("layer", "cause"),
    quick_cases(
        [
            (Picking, "it holds a scatter"),
            (Recurrent, "it takes the gradient of a loop"),
            (Python, "Detected unsupported operations.*PyFunc"),
        ],
        0,
    ),
)
def test_what_xla_cannot_run_well_runs_without_it_and_says_why(layer, cause):
    with pytest.warns(UserWarning, match=f"train step runs without XLA: {cause}"):
        model, _ = assert_like_keras(
            lambda: classifier(layer()), X, CLASSES, only_ours={"whole_batch_loss": False}, **FIT
        )
    assert compiled(model) == [False, True]


@pytest.mark.slow
def test_an_update_that_xla_refuses_is_applied_once_without_it():
    class Signed(optimizers.SGD):
        def update_step(self, gradient, variable, rate):
            super().update_step(gradient * tf.numpy_function(np.sign, [tf.abs(rate)], rate.dtype), variable, rate)

    model, _ = assert_like_keras(lambda: classifier(optimizer=Signed()), X, CLASSES, **FIT)
    assert compiled(model) == [True, False]


@pytest.mark.slow
def test_batches_of_other_lengths_than_the_first_are_not_compiled_each():
    batches = [(TOKENS[:16, :length], TOKENS[:16, :length]) for length in (7, 5, 4, 7)]
    spec = tf.TensorSpec([None, None], tf.int64)
    data = tf.data.Dataset.from_generator(lambda: batches, output_signature=(spec, spec))
    data = data.apply(tf.data.experimental.assert_cardinality(4))
    model, _ = assert_like_keras(tagger, data, virtual_nodes=2, batch_size=None)
    assert step_of(model).phases[0].nodes.function._variants.keys() == {(True, 8, (5,)), (False, 8)}


@pytest.mark.slow
def test_several_devices_and_a_replaced_worker_keep_the_compiled_bits(devices):
    def script():
        determinism.xla_choice = True
        model = noisy_classifier()
        vf.fit(model, X[:30], CLASSES[:30], batch_size=15, virtual_nodes=5, epochs=2, verbose=0)
        assert compiled(model) == [True, True]
        return vf.digest(model)

    alone = script()
    devices(3)
    assert Relay(2)(script) == alone


def test_workers_with_equal_numerics_must_compile_alike(monkeypatch):
    fingerprints = []
    monkeypatch.setattr(FitTask, "run", lambda self: fingerprints.append(self.fingerprint) or 1 / 0)
    for obstacle in (None, "a fault of this worker's own"):
        monkeypatch.setattr(Compiler, "obstacle", lambda *arguments, obstacle=obstacle: obstacle)
        with pytest.raises(ZeroDivisionError):
            vf.fit(classifier(), X, CLASSES)
    assert differences(*fingerprints).startswith(f"XLA for train under {numerics.key()}")


def test_a_setting_that_is_no_boolean_is_refused():
    with pytest.raises(FatalError, match="xla is 'auto'"):
        vf.init(xla="auto")


def test_a_gpu_gets_its_nodes_rows_in_few_uploads_and_the_bits_stay(monkeypatch):
    def train():
        vf.init(xla=True)
        model = keras.Sequential([keras.Input(X.shape[1:]), layers.Dense(1)])
        model.compile("sgd", "mse")
        vf.fit(model, X[:12], CLASSES[:12], batch_size=10, virtual_nodes=4, verbose=0)
        return vf.digest(model)

    def upload(calls):
        uploaded.append(len(calls))
        return uploads.upload(calls)

    def like_a_gpu(self, backend, initialize=Executor.__init__):
        initialize(self, backend)
        self.has_gpus, self.count = True, 1

    uploaded, expected = [], train()
    monkeypatch.setattr(Executor, "__init__", like_a_gpu)
    monkeypatch.setattr(node_function, "upload", upload)
    monkeypatch.setattr(node_function, "UPLOAD_WORDS", 3 * 3 * 64)
    assert run_in(SoloGroup, train) == expected
    assert uploaded == [3, 1, 2]  # The last batch has no rows for two of the nodes.


def test_arguments_of_any_type_and_length_are_unpacked_as_they_were():
    random = np.random.default_rng(0)
    kinds = "int64", "float64", "int32", "float32", "float16", "bfloat16", "uint8", "int16", "bool"
    arrays = [random.integers(0, 2 if kind == "bool" else 99, (3, 23)).astype(kind) for kind in kinds]
    arrays += [np.float32([1e-42, -0.0, np.nan]), np.zeros((2, 0), np.int32)]
    function = uploads.PackedFunction(call_compiled, [tf.TensorSpec(each.shape, each.dtype) for each in arrays])
    vectors = uploads.upload([(function, list(map(np.flip, arrays))), (function, arrays)])
    for array, result in zip(arrays, map(np.asarray, function.of_vector(vectors[1])), strict=True):
        assert (result.dtype, result.shape, result.tobytes()) == (array.dtype, array.shape, array.tobytes())
