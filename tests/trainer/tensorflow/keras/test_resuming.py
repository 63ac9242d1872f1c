"""A job that is run again trains what its script now asks for, or is refused."""

from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf

import virtualflow as vf
from tests.harness.sampling import quick_cases
from tests.trainer.tensorflow.keras.one_process_faults import Killed
from tests.trainer.tensorflow.keras.parity import VALUES, X, regressor
from tests.trainer.tensorflow.keras.reruns import run
from virtualflow.core.checkpoint import format
from virtualflow.core.errors import FatalError

FIT = {"batch_size": 16, "shuffle": False, "verbose": 0}
CORRECTED = VALUES.copy()
CORRECTED[33, 1] += 1


def train_and_score(targets=VALUES, scored=VALUES, epochs=2):
    model = regressor()
    vf.fit(model, X, targets, epochs=epochs, **FIT)
    return vf.evaluate(model, X, scored, verbose=0), model


@pytest.mark.parametrize("stop_at", quick_cases([None, 4], 1), ids=["finished", "stopped"])
def test_one_corrected_label_is_refused_by_name(tmp_path, stop_at):
    run(tmp_path, train_and_score, stop_at=stop_at)
    with pytest.raises(FatalError, match=r"differs from the checkpoint .* in: train data's targets \([^)]*\)\. "):
        run(tmp_path, partial(train_and_score, CORRECTED))


def test_an_evaluation_of_other_data_is_refused_or_under_always_run_again(tmp_path):
    old, _ = run(tmp_path, train_and_score)
    changed = partial(train_and_score, scored=CORRECTED)
    with pytest.raises(FatalError, match="test data's targets"):
        run(tmp_path, changed)

    new, model = run(tmp_path, changed, "Always")
    assert new == pytest.approx(model.evaluate(X, CORRECTED, verbose=0)) and new != old
    assert run(tmp_path, changed)[0] == new


def two_fits(second_targets, first_epochs=1):
    model = regressor()
    vf.fit(model, X, VALUES, epochs=first_epochs, **FIT)
    vf.fit(model, X, second_targets(model), **FIT)
    return vf.digest(model)


def test_the_data_of_a_second_fit_is_compared_too(tmp_path):
    run(tmp_path, partial(two_fits, lambda model: VALUES))
    with pytest.raises(FatalError, match="train data's targets"):
        run(tmp_path, partial(two_fits, lambda model: CORRECTED))


@pytest.mark.parametrize("way", quick_cases(["called", "traced before", "get_weights"], 0))
def test_a_script_that_makes_its_data_with_its_model_resumes(tmp_path, way):
    def script():
        model = regressor()
        label = {
            "called": model,
            "traced before": tf.function(lambda x: model(x)),
            "get_weights": lambda x: x @ model.get_weights()[0][:, :2],
        }[way]
        for _ in range(3):
            vf.fit(model, X, np.asarray(label(X)) + 1, **FIT)
        return vf.digest(model)

    run(tmp_path, script, stop_at=7)
    assert run(tmp_path, script) == run(tmp_path / "undisturbed", script)


def test_a_shuffled_dataset_that_a_callback_has_read_is_not_taken_for_other_data(tmp_path):
    def script():
        model, data = regressor(), tf.data.Dataset.from_tensor_slices((X, VALUES)).shuffle(35).batch(16)
        reader = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: list(data))
        vf.fit(model, X, VALUES, callbacks=[reader], **FIT)
        return vf.evaluate(model, data, verbose=0)

    assert run(tmp_path, script) == run(tmp_path, script)


def test_under_always_a_changed_fit_that_later_training_rests_on_is_refused(tmp_path):
    run(tmp_path, partial(two_fits, lambda model: VALUES))
    with pytest.raises(FatalError, match=r"vf call 1 differs .* in: epochs .* a later call has trained since"):
        run(tmp_path, partial(two_fits, lambda model: VALUES, first_epochs=2), "Always")


@pytest.mark.parametrize(
    ("stop_at", "change", "phrase"),
    quick_cases(
        [
            (None, {"targets": CORRECTED}, "train data's targets .* no step left"),
            (None, {"epochs": 1}, "epochs .* no step left"),
            (4, {"epochs": 1}, "is in epoch 2, and the script asks for only 1"),
        ],
        2,
    ),
)
def test_under_always_a_change_that_could_have_no_effect_is_refused(tmp_path, stop_at, change, phrase):
    run(tmp_path, train_and_score, stop_at=stop_at)
    with pytest.raises(FatalError, match=phrase):
        run(tmp_path, partial(train_and_score, **change), "Always")


def test_under_always_a_change_to_the_code_after_training_keeps_the_model(tmp_path):
    score, model = run(tmp_path, train_and_score)
    again, kept = run(tmp_path, train_and_score, "Always", version=2)
    assert (again, vf.digest(kept)) == (score, vf.digest(model))


def decaying(fit, rates, epochs, callbacks=()):
    """Halves the learning rate after each epoch. Where `rates` has a number, the script sets that before a fit."""
    model = regressor()
    model.compile(keras.optimizers.SGD(rates[0], momentum=0.5), "mse")
    rate = model.optimizer.learning_rate
    halve = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: rate.assign(rate / 2))
    for given, count in zip(rates, epochs, strict=True):
        rate.assign(given or rate)
        fit(model, X, VALUES, epochs=count, callbacks=[halve, *callbacks], **FIT)
    return model


@pytest.mark.parametrize("stop_at", quick_cases([None, 3], 1), ids=["finished", "stopped"])
def test_under_always_a_changed_learning_rate_takes_effect_and_keeps_its_decay(tmp_path, stop_at):
    def change(epoch, logs):
        if epoch == 1:
            setter.model.optimizer.learning_rate = 0.02 / 2

    run(tmp_path, partial(decaying, vf.fit, [0.1], [1]), stop_at=stop_at)
    changed = partial(decaying, vf.fit, [0.02], [3])
    run(tmp_path, changed, "Always", stop_at=5)
    ours = run(tmp_path, changed, "Always", version=2)

    keras.utils.set_random_seed(0)
    setter = keras.callbacks.LambdaCallback(on_epoch_begin=change)
    theirs = decaying(keras.Model.fit, [0.1], [3], [setter])
    assert float(ours.optimizer.learning_rate) == pytest.approx(0.02 / 8)
    for left, right in zip(ours.get_weights(), theirs.get_weights(), strict=True):
        np.testing.assert_allclose(left, right, atol=1e-6)


def test_a_checkpoint_of_an_earlier_format_gives_the_old_rate_in_its_fingerprint(tmp_path):
    run(tmp_path, partial(decaying, vf.fit, [0.1], [2]), stop_at=4)
    [path] = (tmp_path / "checkpoints").iterdir()
    checkpoint = format.read(path.read_bytes())
    del checkpoint["parts"]["learning_rates"], checkpoint["parts"]["model_changes"]
    with path.open("wb") as file:
        format.write(file, checkpoint)

    model = run(tmp_path, partial(decaying, vf.fit, [0.02], [2]), "Always")
    assert float(model.optimizer.learning_rate) == pytest.approx(0.02 / 4)


@pytest.mark.parametrize(
    ("before", "after", "expected"), quick_cases([(None, None, 0.1 / 8), (0.04, 0.08, 0.08 / 4)], 1)
)
def test_a_second_fits_rate_changes_only_if_the_script_changes_it(tmp_path, before, after, expected):
    run(tmp_path, partial(decaying, vf.fit, [0.1, before], [1, 1]))
    model = run(tmp_path, partial(decaying, vf.fit, [0.1, after], [1, 2]), "Always")
    assert float(model.optimizer.learning_rate) == pytest.approx(expected)


def test_a_fit_is_stored_before_it_overwrites_the_file_that_its_weights_came_from(tmp_path):
    def script(path, dies):
        def die(epoch, logs):
            if dies:
                raise Killed

        model, best = regressor(), keras.callbacks.ModelCheckpoint(path, save_weights_only=True)
        vf.fit(model, X, VALUES, callbacks=[best], **FIT)
        model.load_weights(path)
        vf.fit(model, X, VALUES, callbacks=[best, keras.callbacks.LambdaCallback(on_epoch_end=die)], **FIT)
        return vf.digest(model)

    assert run(tmp_path, partial(script, tmp_path / "best.weights.h5", dies=True)) is None
    resumed = run(tmp_path, partial(script, tmp_path / "best.weights.h5", dies=False))
    vf.init()
    assert resumed == script(tmp_path / "plain.weights.h5", dies=False)


@pytest.mark.parametrize("call", quick_cases([vf.fit, vf.evaluate], 0))
def test_other_weights_from_a_file_are_refused_unless_a_fit_is_under_way(tmp_path, call):
    def script(seed):
        model = regressor()
        model.layers[0].kernel.assign(np.random.default_rng(seed).normal(size=(5, 6)))
        call(model, X, VALUES, batch_size=16, verbose=0)
        return vf.digest(model)

    expected = run(tmp_path, partial(script, 1))
    assert run(tmp_path, partial(script, 1)) == expected
    with pytest.raises(FatalError, match="in: weights before training"):
        run(tmp_path, partial(script, 2))
    if call is vf.fit:  # A script may load the file that its ModelCheckpoint writes.
        run(tmp_path / "stopped", partial(script, 1), stop_at=1)
        assert run(tmp_path / "stopped", partial(script, 2)) == expected
