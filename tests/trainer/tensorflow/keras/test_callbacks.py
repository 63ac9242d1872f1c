"""Callbacks run as in Keras, also through interruptions and on workers that replace each other."""

import collections
import shutil
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks

import virtualflow as vf
from tests.trainer.tensorflow.keras.one_process_faults import Flaky, Relay, run_in
from tests.trainer.tensorflow.keras.parity import (
    CLASSES,
    VALUES,
    X,
    assert_like_keras,
    classifier,
    noisy_classifier,
    regressor,
)
from virtualflow.core import runtime
from virtualflow.core.errors import FatalError
from virtualflow.core.group.solo_group import SoloGroup
from virtualflow.core.task import Total

FIT = {"batch_size": 16, "virtual_nodes": 4, "verbose": 0}


class HookLog(callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.entries = []


for _hook in (name for name in vars(callbacks.Callback) if name.startswith("on_") and name.count("_") > 1):
    setattr(
        HookLog,
        _hook,
        lambda self, at=None, logs=None, hook=_hook: self.entries.append((hook, at if isinstance(at, int) else None)),
    )


def test_hooks_and_the_rest_of_fit_follow_keras():
    logs_of_hooks = []

    def listeners():
        logs_of_hooks.append(HookLog())
        return [logs_of_hooks[-1], callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.5 + 0.01 * epoch)]

    options = {"initial_epoch": 1, "epochs": 5, "steps_per_epoch": 2, "validation_freq": 2, "validation_steps": 2}
    with pytest.warns(UserWarning, match="ran out"):
        assert_like_keras(
            classifier,
            X,
            CLASSES,
            callbacks=listeners,
            validation_data=(X, CLASSES),
            validation_batch_size=5,
            **options,
        )
    assert logs_of_hooks[0].entries == logs_of_hooks[1].entries


def test_early_stopping_and_plateaus_follow_keras():
    def listeners():
        return [
            callbacks.ReduceLROnPlateau(patience=1, min_delta=1),
            callbacks.EarlyStopping(patience=2, min_delta=1, restore_best_weights=True),
        ]

    _, history = assert_like_keras(classifier, X, CLASSES, callbacks=listeners, validation_split=0.2, epochs=9)
    assert history.epoch == [0, 1, 2]


def test_a_nan_stops_training_after_its_step():
    model, targets = regressor(), VALUES.copy()
    targets[20] = np.nan
    history = vf.fit(model, X, targets, epochs=3, shuffle=False, callbacks=[callbacks.TerminateOnNaN()], **FIT)
    assert (history.epoch, model.optimizer.iterations.numpy()) == ([0], 2)


class Annealer(callbacks.Callback):
    """Has state of several kinds, sets the learning rate from it, and predicts."""

    def __init__(self, own_path):
        super().__init__()
        self.own_path = own_path
        self.recent = collections.deque(maxlen=2)
        self.random = np.random.default_rng(0)

    def on_train_begin(self, logs=None):
        self.batches = 0

    def on_train_batch_begin(self, batch, logs=None):
        self.batches += 1
        self.model.optimizer.learning_rate.assign(self.model.optimizer.learning_rate * self.random.uniform(0.9, 1))

    def on_epoch_end(self, epoch, logs=None):
        self.recent.append(float(vf.predict(self.model, X[:4], verbose=0).max()))
        logs["probe"] = sum(self.recent) + self.batches


def two_phases(folder):
    """Each run of the script has a folder of its own, as on pods that share no volume."""
    shutil.rmtree(folder, ignore_errors=True)
    model, best, annealer = noisy_classifier(), folder / "best.weights.h5", Annealer(folder)
    listeners = [
        annealer,
        callbacks.ModelCheckpoint(best, save_best_only=True, save_weights_only=True, mode="max"),
        callbacks.CSVLogger(folder / "log.csv", append=True),
        callbacks.ReduceLROnPlateau(patience=1, min_delta=1),
        callbacks.EarlyStopping(patience=2, min_delta=1, restore_best_weights=True),
    ]
    options = FIT | {"callbacks": listeners, "validation_split": 0.1, "whole_batch_loss": False}
    first = vf.fit(model, X, CLASSES, epochs=9, **options)
    model.load_weights(best)
    score = vf.evaluate(model, X, CLASSES, verbose=0)
    model.layers[0].trainable = False
    model.compile("sgd", "sparse_categorical_crossentropy")
    second = vf.fit(model, X + np.random.rand(), CLASSES, epochs=2, **options)
    model.load_weights(best)
    predictions = vf.predict(model, X, batch_size=16, verbose=0)
    assert annealer.own_path == folder
    return (
        vf.digest(model),
        first.history,
        score,
        second.history,
        predictions.tolist(),
        (folder / "log.csv").read_text(),
    )


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
@pytest.mark.slow
def test_a_two_phase_script_ends_the_same_through_replaced_workers(tmp_path):
    expected = Relay()(lambda: two_phases(tmp_path / "steady"))
    assert len(expected[-1].splitlines()) == 1 + 3 + 2
    # The worker is replaced in validation, in evaluate, in the second fit, and in predict.
    relay = Relay(10, 13, 17, 24)
    assert relay(lambda: two_phases(tmp_path / f"run-{relay.runs}")) == expected


def test_an_interrupted_iteration_runs_no_callback_twice(tmp_path):
    def script():
        model, hook_log = classifier(), HookLog()
        vf.fit(model, X, CLASSES, epochs=2, validation_split=0.1, callbacks=[hook_log], **FIT)
        return vf.digest(model), hook_log.entries

    before = Flaky.interruptions
    assert run_in(Flaky, script) == run_in(SoloGroup, script)
    assert Flaky.interruptions - before == 8


class Pair(SoloGroup):
    """Has a second member that computes nothing, and says what `other` makes of this one's words."""

    size = 2

    def other(self, words):
        return words

    def sum(self, compute, words=(), overlap=None):
        self.iterations = getattr(self, "iterations", 0) + 1
        return Total(super().sum(compute).sums, [list(words), self.other(list(words))])


def test_another_workers_vote_stops_this_one():
    class Stopping(Pair):
        def other(self, words):
            return [int(self.iterations == 3), *words[1:]]

    model = classifier()
    history = run_in(Stopping, lambda: vf.fit(model, X, CLASSES, epochs=5, **FIT))
    assert (history.epoch, model.optimizer.iterations.numpy()) == ([0], 2)


@pytest.mark.parametrize(
    ("iteration", "message"), [(1, r"data differ.*sorted\(os.listdir"), (4, "weights differ.*every worker")]
)
def test_workers_that_disagree_are_told_the_cure(iteration, message):
    class Disagreeing(Pair):
        def other(self, words):
            return [words[0], words[1] ^ (self.iterations == iteration)]

    listeners = [callbacks.LambdaCallback()]
    with pytest.raises(FatalError, match=message):
        run_in(Disagreeing, lambda: vf.fit(classifier(), X, CLASSES, callbacks=listeners, **FIT))


def test_only_the_chief_writes_and_a_new_chief_carries_on(tmp_path, monkeypatch):
    class Promoted(Pair):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            monkeypatch.setattr(runtime, "is_chief", lambda: self.rank == self.chief_rank)

        chief_rank = property(lambda self: int(getattr(self, "iterations", 0) < 5))

    listeners = [
        callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras"),
        callbacks.TensorBoard(tmp_path / "events", update_freq=1),
        callbacks.CSVLogger(tmp_path / "log.csv"),
    ]
    model = classifier()
    run_in(
        Promoted,
        lambda: vf.fit(model, X, CLASSES, epochs=3, validation_data=(X[:4], CLASSES[:4]), callbacks=listeners, **FIT),
    )

    assert sorted(path.name for path in tmp_path.glob("*.keras")) == ["2.keras", "3.keras"]
    assert vf.digest(keras.saving.load_model(tmp_path / "3.keras")) == vf.digest(model)
    assert [line.split(",")[0] for line in (tmp_path / "log.csv").read_text().splitlines()] == ["epoch", "0", "1", "2"]
    steps = collections.defaultdict(list)
    for path in (tmp_path / "events" / "train").iterdir():
        for event in tf.compat.v1.train.summary_iterator(str(path)):
            for value in event.summary.value:
                steps[value.tag].append(event.step)
    assert (steps["epoch_loss"], steps["batch_loss"]) == ([1, 2], [4, 5, 6, 7, 8, 9])


@pytest.mark.parametrize("terminal", [True, False])
def test_a_terminal_gets_a_bar_and_a_log_gets_lines(terminal, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    vf.fit(classifier(), X, CLASSES, batch_size=16, epochs=2)
    shown = capsys.readouterr().out
    assert ("━" in shown, "Epoch 2/2 - step 3/3 - loss: " in shown) == (terminal, not terminal)
