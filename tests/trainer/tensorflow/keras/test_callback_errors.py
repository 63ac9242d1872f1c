"""A script that catches an exception from a callback goes on as in Keras, whichever worker raises it."""

import errno

import keras
import pytest

import virtualflow as vf
from tests.harness.sampling import quick_cases
from tests.trainer.tensorflow.keras.one_process_faults import Relay, through_codec
from tests.trainer.tensorflow.keras.parity import VALUES, X, assert_same_weights, regressor, twins
from virtualflow.core.state.callback_errors import describe_error, rebuild_error

FIT = {"batch_size": 16, "epochs": 2, "verbose": 0, "validation_data": (X[:8], VALUES[:8])}


class Pruned(Exception):
    def __init__(self, hook, calls):
        super().__init__(f"in {hook}")
        self.calls = calls


class Pruner(keras.callbacks.Callback):
    def __init__(self, hook, at):
        super().__init__()
        self.calls = 0

        def count(*arguments, **logs):
            self.calls += 1
            if self.calls == at:
                raise Pruned(hook, self.calls)

        setattr(self, hook, count)


def search(model, fit, hook, at, **options):
    with pytest.raises(Pruned, match=hook) as caught:
        fit(model, X, VALUES, callbacks=[Pruner(hook, at)], **FIT, **options)
    pruned = caught.value.calls, dict(model.history.history), int(model.optimizer.iterations)
    return pruned, fit(model, X, VALUES, **FIT, **options).history


@pytest.mark.parametrize(
    ("hook", "at", "iterations"),
    quick_cases(
        [("on_train_begin", 1, 0), ("on_train_batch_end", 5, 6), ("on_epoch_end", 1, 3), ("on_train_end", 1, 10)], 1
    ),
)
def test_a_newcomer_raises_it_again_and_trains_on_from_the_same_state(hook, at, iterations):
    def script():
        return search(model := regressor(), vf.fit, hook, at, virtual_nodes=2), vf.digest(model)

    vf.init()
    plain = script()
    assert Relay(iterations + 2)(script) == plain


@pytest.mark.slow
def test_the_next_fit_starts_where_that_of_keras_does():
    theirs, ours = twins(regressor)
    (calls, logs, steps), _ = search(theirs, keras.Model.fit, "on_train_batch_end", 5, shuffle=False)
    pruned, _ = search(ours, vf.fit, "on_train_batch_end", 5, shuffle=False, virtual_nodes=2)
    assert pruned == (calls, {name: pytest.approx(values, rel=1e-5) for name, values in logs.items()}, steps)
    assert_same_weights(ours, theirs)


def test_an_evaluation_can_be_ended_so_too():
    def script():
        model = regressor()
        with pytest.raises(Pruned):
            vf.evaluate(model, X, VALUES, batch_size=16, callbacks=[Pruner("on_test_batch_end", 2)], verbose=0)
        return vf.fit(model, X, VALUES, **FIT).history

    assert Relay(3)(script) == Relay()(script)


def test_an_error_keeps_its_arguments_and_falls_back_to_a_base_class_that_exists():
    described = through_codec(describe_error(FileNotFoundError(errno.ENOENT, "gone")))
    described["classes"].insert(0, "not_imported.Missing")
    error = rebuild_error(described)
    assert (type(error), error.errno, str(error)) == (FileNotFoundError, errno.ENOENT, "[Errno 2] gone")
