"""What a job records of a step, and what a replay shows of it, against Keras on the whole batch."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import virtualflow as vf
from tests.harness.sampling import quick_cases
from tests.trainer.tensorflow.keras.parity import CLASSES, TOKENS, VALUES, X, classifier, regressor, tagger
from virtualflow.backends.tensorflow.keras.tasks import step_loop
from virtualflow.backends.tensorflow.keras.tasks.fit_task import FitTask
from virtualflow.backends.tensorflow.step.recording import Recording, _fetched_together
from virtualflow.core import runtime
from virtualflow.core.group.solo_group import SoloGroup


@pytest.fixture
def tasks(monkeypatch):
    """Lists the tasks of the test's fits, each of which records its steps as it would in a job."""
    made, prepare = [], FitTask.prepare

    def recording(task, ahead):
        task.loops[0].recording = Recording(task.loops[0].step, task.virtual_nodes)
        made.append(task)
        prepare(task, ahead)

    monkeypatch.setattr(FitTask, "prepare", recording)
    return made


class OwnStep(keras.Sequential):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.compute_loss(y=data[1], y_pred=self(data[0]))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"my_loss": loss}


def own_step():
    model = OwnStep([keras.Input([5]), layers.Dense(2)])
    model.compile("sgd", "mse")
    return model


def large_table():
    model = keras.Sequential([keras.Input([7]), layers.Embedding(1 << 18, 4), layers.Flatten(), layers.Dense(2)])
    model.compile("sgd", "mse")
    return model


CASES = {
    "metrics": (lambda: classifier(metrics=["accuracy"]), X, CLASSES, 1e-5),
    "a masked loss": (tagger, TOKENS, TOKENS, 1e-5),
    "a masked loss and a regularizer": (lambda: tagger(regularizer="l2"), TOKENS, TOKENS, 1e-5),
    "a loss scale": (
        lambda: classifier(optimizer=keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD())),
        X,
        CLASSES,
        1e-5,
    ),
    "its own step": (own_step, X, VALUES, 1e-5),
    "a large table": (large_table, TOKENS, VALUES, 1e-5),
    "a norm that is estimated": (
        lambda: regressor(layers.Dense(600, "tanh"), layers.Dense(600, "tanh")),
        X,
        VALUES,
        0.05,
    ),
}


def by_keras(model, x, y):
    with tf.GradientTape() as tape:
        loss = model.compute_loss(x, tf.constant(y), model(x))
    gradients = map(tf.convert_to_tensor, tape.gradient(loss, model.trainable_weights))
    return [float(loss), float(tf.linalg.global_norm(list(gradients)))]


@pytest.mark.parametrize("case", quick_cases(CASES, 0, 1))
def test_a_steps_own_loss_and_gradient_norm_are_kerass(tasks, case, monkeypatch):
    build, x, y, tolerance = CASES[case]
    model, advance, expected, found = build(), FitTask.advance, [], []

    def inspecting_the_second(task, group):
        if task.progress.step == 1:
            expected.extend(by_keras(model, x[rows], y[rows]) for rows in (slice(16, 32), slice(16, 22)))
            monkeypatch.setattr(FitTask, "advance", advance)
            return found.append(task.inspect_step(SoloGroup(3, runtime.current().executor), None))
        return advance(task, group)

    monkeypatch.setattr(FitTask, "advance", inspecting_the_second)
    vf.fit(model, x, y, batch_size=16, shuffle=False, virtual_nodes=3, verbose=0)

    record, batch, node = tasks[0].take_step_records()[1], found[0]["batch"], found[0]["virtual_nodes"][0]
    assert (record.step, [record.loss, record.gradient_norm]) == (2, pytest.approx(expected[0], tolerance))
    assert [batch.loss, batch.gradient_norm] == pytest.approx(expected[0], 1e-5)
    if "regularizer" not in case:  # There a node's tokens are weighed against the whole batch's.
        assert [node.loss, node.gradient_norm] == pytest.approx(expected[1], 1e-5)


@pytest.mark.slow
def test_many_steps_in_one_execution_record_what_single_ones_do_and_recording_changes_no_bit(tasks, monkeypatch):
    monkeypatch.setattr(step_loop, "QUICK_SECONDS", 60)
    monkeypatch.setattr(step_loop, "QUICK_STEPS_FIRST", 2)
    executions, note = [], Recording.note_multi_step
    monkeypatch.setattr(Recording, "note_multi_step", lambda *arguments: executions.append(note(*arguments)))

    def digest(*callbacks):
        vf.init()
        vf.fit(
            model := classifier(optimizer="adam"),
            X,
            CLASSES,
            batch_size=3,
            epochs=2,
            virtual_nodes=2,
            verbose=0,
            callbacks=callbacks,
        )
        return vf.digest(model)

    digests = {digest(keras.callbacks.LambdaCallback(on_batch_end=lambda batch, logs: None)), digest()}
    singly, together = (task.take_step_records() for task in tasks)
    assert executions and len(singly) == 24 and singly == together
    assert len({record.data for record in singly}) == len({record.result for record in singly}) == 24
    monkeypatch.undo()
    assert digests == {digest()}


def test_the_one_fetch_of_a_gpu_gives_what_separate_ones_do(monkeypatch):
    parts, scalars = [tf.constant([1e-42, np.nan]), tf.constant([3.0])], tf.constant([0.1, -7e300], tf.float64)
    separately = _fetched_together(parts, scalars)
    monkeypatch.setattr(type(scalars), "backing_device", "/device:GPU:0")
    assert [each.tobytes() for each in _fetched_together(parts, scalars)] == [each.tobytes() for each in separately]


def test_the_layer_where_the_backward_pass_first_meets_a_nan_is_named(tasks, monkeypatch, tmp_path):
    root = layers.Lambda(lambda x: tf.sqrt(tf.nn.relu(x) * x * 0))
    model, found, advance = regressor(layers.Dense(4, name="before"), root), [], FitTask.advance

    def inspecting(task, group):
        monkeypatch.setattr(FitTask, "advance", advance)
        found.append(task.inspect_step(group, tmp_path))

    monkeypatch.setattr(FitTask, "advance", inspecting)
    vf.fit(model, tf.data.Dataset.from_tensor_slices((X, VALUES)).batch(2).take(1), virtual_nodes=3, verbose=0)
    batch, nodes = found[0]["batch"], found[0]["virtual_nodes"]
    assert batch.layer.endswith("/before") and np.isfinite(batch.loss) and np.isnan(batch.layer_norm)
    assert [(node.rows, node.examples) for node in nodes] == [(1, None), (1, None), (0, None)]
    np.testing.assert_array_equal(np.load(tmp_path / "batch.npz")["x"], X[:2])


def test_the_node_whose_label_is_out_of_range_is_named_and_the_others_are_still_shown(tasks, monkeypatch):
    found, advance = [], FitTask.advance

    def inspecting(task, group):
        monkeypatch.setattr(FitTask, "advance", advance)
        found.extend(task.inspect_step(group, None)["virtual_nodes"])
        advance(task, group)

    monkeypatch.setattr(FitTask, "advance", inspecting)
    with pytest.raises(tf.errors.InvalidArgumentError):
        vf.fit(
            classifier(), X[:6], np.array([0, 1, 2, 7, 0, 1]), batch_size=6, shuffle=False, virtual_nodes=3, verbose=0
        )
    assert [(node.examples, "7" in (node.error or ""), node.loss > 0) for node in found] == [
        ([0, 1], False, True),
        ([2, 3], True, False),
        ([4, 5], False, True),
    ]
