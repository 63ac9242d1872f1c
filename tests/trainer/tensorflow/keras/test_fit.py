"""A fit's traces, progress, fingerprint, digest and exported weights."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import virtualflow as vf
from tests.trainer.tensorflow.keras.one_process_faults import Relay, run_in, saved_parts
from tests.trainer.tensorflow.keras.parity import (
    CLASSES,
    VALUES,
    X,
    assert_same_weights,
    classifier,
    noisy_classifier,
    twins,
)
from virtualflow.backends.tensorflow.keras.state.export import export_weights
from virtualflow.core.group.solo_group import SoloGroup


class Watched(SoloGroup):
    def run(self, task):
        result = super().run(task)
        Watched.task = task
        return result


def test_a_loop_of_calls_with_short_batches_traces_once():
    traces = []

    class Counted(layers.Layer):
        def call(self, x):
            traces.append(x.shape)
            return x

    model = classifier(Counted())
    traces.clear()
    for _ in range(3):
        vf.fit(model, X, CLASSES, batch_size=16, virtual_nodes=6, verbose=0)
    assert len(traces) == 1


def test_progress_ends_with_the_digest_and_the_fingerprint_ignores_names_and_history():
    def script():
        model = noisy_classifier(metrics=["accuracy"])
        history = vf.fit(model, X, CLASSES, batch_size=16, epochs=2, verbose=0)
        first = Watched.task
        assert first.progress.metrics == {name: values[-1] for name, values in history.history.items()}
        assert (first.progress.step, first.progress.total_steps, first.progress.digest) == (6, 6, vf.digest(model))
        model.optimizer.learning_rate = 0.5
        vf.fit(model, X, CLASSES, batch_size=16, epochs=2, verbose=0)
        assert Watched.task.fingerprint == first.fingerprint
        vf.fit(noisy_classifier(), X, CLASSES, batch_size=16, epochs=2, verbose=0)
        assert Watched.task.fingerprint == first.fingerprint
        vf.fit(classifier(), X[:9], CLASSES[:9], batch_size=8, seed=3, verbose=0)
        return {name for name, value in Watched.task.fingerprint.items() if value != first.fingerprint[name]}

    assert run_in(Watched, script) == {"model", "optimizer", "data size", "batch size", "seed", "epochs"}


@pytest.fixture(scope="module")
def shared_model():
    """A model that keeps its traces from one test to the next."""
    return classifier()


@pytest.mark.parametrize(
    ("option", "value"),
    [("shuffle", False), ("class_weight", {0: 2.0}), ("steps_per_epoch", 2), ("validation_freq", [2])],
)
def test_the_fingerprint_covers_each_option_that_changes_the_result(shared_model, option, value):
    def script():
        model = shared_model
        vf.fit(model, X, CLASSES, batch_size=16, verbose=0)
        first = Watched.task.fingerprint
        vf.fit(model, X, CLASSES, batch_size=16, verbose=0, **{option: value})
        return {name for name, entry in Watched.task.fingerprint.items() if entry != first[name]}

    assert run_in(Watched, script) == {option}


def test_the_digest_covers_weights_and_optimizer():
    model = noisy_classifier()
    model.optimizer.build(model.trainable_weights)
    digests = {vf.digest(model)}
    for variable in (model.weights[0], model.non_trainable_weights[0], model.optimizer.variables[-1]):
        variable.assign(variable + 1)
        digests.add(vf.digest(model))
    assert len(digests) == 4


def test_a_variable_outside_the_model_travels_with_it():
    def script():
        scale = tf.Variable(1.0)
        model = keras.Sequential([layers.Dense(2)])
        model.compile("sgd", lambda y, predicted: scale * (y - predicted) ** 2)
        anneal = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: scale.assign(scale / 2))
        vf.fit(model, X, VALUES, epochs=3, callbacks=[anneal], verbose=0)
        return vf.digest(model)

    assert Relay(4)(script) == Relay()(script)


def test_exported_weights_load_into_a_fresh_model(tmp_path):
    def build():
        return keras.Sequential([noisy_classifier(), layers.Dense(3, "softmax", lora_rank=1)])

    model, fresh = twins(build)
    model.compile("adam", "sparse_categorical_crossentropy")
    run_in(Watched, lambda: vf.fit(model, X, CLASSES, verbose=0))
    export_weights(saved_parts(Watched.task), tmp_path / "model.weights.h5")
    fresh.build([None, 5])
    fresh.load_weights(tmp_path / "model.weights.h5")
    assert_same_weights(fresh.layers[0], model.layers[0], tolerance=0)
    np.testing.assert_allclose(fresh(X), model(X), atol=1e-6)
    with pytest.raises(ValueError, match="holds no model"):
        export_weights({}, tmp_path / "none.weights.h5")
