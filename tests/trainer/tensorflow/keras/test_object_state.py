"""The script's own state reaches a newcomer whole, or the newcomer is refused."""

import functools
import random
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf

import virtualflow as vf
from tests.harness.sampling import quick_cases
from tests.trainer.core.state.travel import Counting, travel
from tests.trainer.tensorflow.keras.one_process_faults import Relay
from tests.trainer.tensorflow.keras.parity import VALUES, X, regressor
from virtualflow.core import codec, runtime
from virtualflow.core.errors import FatalError
from virtualflow.core.state.content_hash import content_hash
from virtualflow.core.state.flat_values import Flattener

FIT = {"batch_size": 16, "virtual_nodes": 2, "verbose": 0}
SAME = {"batch_size": 16, "shuffle": False, "verbose": 0}
STEPS = -(-len(X) // 16)


@pytest.fixture
def warnings_given(monkeypatch):
    given = []
    monkeypatch.setattr(runtime.Runtime, "warn", lambda self, reason, message: given.append(f"{reason}: {message}"))
    return given


def test_a_new_seed_generator_arrives_with_its_type():
    sent, received, _ = travel(lambda owner: setattr(owner, "value", keras.random.SeedGenerator(5)))
    assert type(received) is type(sent)
    assert content_hash(received) == content_hash(sent) is not None


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: keras.random.SeedGenerator(1), lambda owner: owner.value.next()),
        (keras.metrics.Mean, lambda owner: owner.value.update_state(3.0)),
        (regressor, lambda owner: owner.value.weights[1].assign(np.ones(6))),
        (lambda: keras.optimizers.schedules.CosineDecay(1.0, 5), lambda owner: setattr(owner.value, "alpha", 0.5)),
    ],
)
def test_a_change_in_place_arrives_in_the_object_that_the_script_holds(make, change):
    sent, received, before = travel(change, make)
    assert received is before
    assert content_hash(received) == content_hash(sent) != content_hash(make())


@pytest.mark.parametrize(
    ("make", "stored", "prerequisites"),
    [
        (lambda: tf.Variable([1.0]), ("variable", np.float32([1])), []),
        (lambda: tf.constant([1.0]), ("tensor", np.float32([1])), []),
        (lambda: keras.random.SeedGenerator(5), ("seeds", np.int64([5, 0])), []),
        (keras.metrics.Sum, ("variables", [np.zeros((), np.float32)]), ["Sum of 1 variables"]),
        (keras.layers.ReLU, ("local", None), ["ReLU"]),
        (keras.utils.PyDataset, ("local", None), ["PyDataset"]),
        (lambda: tf.data.Dataset.range(1), ("local", None), ["_RangeDataset"]),
    ],
)
def test_the_frameworks_objects_keep_their_stored_form(make, stored, prerequisites):
    flattener = Flattener(trained=())
    assert codec.to_bytes(flattener(make())) == codec.to_bytes(stored)
    assert flattener.prerequisites == prerequisites


class Nudge(keras.callbacks.Callback):
    """Moves a weight by whatever `amount` gives, so that lost state shows in the digest."""

    def on_epoch_end(self, epoch, logs=None):
        bias = self.model.layers[0].bias
        bias.assign_add(np.full(bias.shape, 0.01 * float(self.amount()), "float32"))


class Seeded(Nudge):
    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(1)

    def amount(self):
        return keras.random.normal((), seed=self.seeds) + keras.random.normal(()) + np.random.rand() + random.random()


class WithStateDict(Nudge, Counting):
    def __init__(self):
        Nudge.__init__(self)
        Counting.__init__(self)
        self.amount = self.take


class Shadowing(Nudge):
    def on_train_begin(self, logs=None):
        self.shadow = keras.models.clone_model(self.model)
        self.shadow.set_weights(self.model.get_weights())

    def amount(self):
        kernel = self.shadow.weights[0]
        kernel.assign(0.5 * kernel + 0.5 * self.model.weights[0])
        return kernel[0, 0]


def tracking():
    counting, callback = vf.track(Counting()), Nudge()
    callback.amount = lambda: counting.take()
    return callback


@pytest.mark.parametrize("make", quick_cases([Seeded, WithStateDict, Shadowing, tracking], 0, 3))
def test_a_callbacks_state_survives_newcomers(make, warnings_given):
    def script():
        vf.fit(model := regressor(), X, VALUES, epochs=4, callbacks=[make()], **FIT)
        return vf.digest(model)

    assert Relay(6, 13)(script) == Relay()(script)
    assert warnings_given == []


def test_draws_between_calls_may_depend_on_the_weights():
    def script():
        model, generator, stopping = (
            regressor(),
            vf.track(np.random.default_rng(0)),
            keras.callbacks.EarlyStopping("loss"),
        )
        for phase in range(3):
            order = generator.permutation(np.random.permutation(len(X)))
            vf.fit(model, X[order], VALUES[order] + random.random(), callbacks=[] if phase else [stopping], **FIT)
            for _ in range(int(300 * abs(float(model(X[:1])[0, 0])))):
                np.random.random(), random.random(), generator.random()
        return vf.digest(model), stopping.best

    assert Relay(10)(script) == Relay()(script)


def test_what_cannot_travel_is_named_after_the_first_epoch(warnings_given, tmp_path):
    heard = []

    class Keeper(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.log, self.lock = (tmp_path / "log").open("w"), threading.Lock()
            self.rates = (0.1**power for power in range(9))

        def on_epoch_end(self, epoch, logs=None):
            self.log.write(str(next(self.rates)))
            self.best = keras.models.clone_model(self.model)

    listener = keras.callbacks.LambdaCallback()
    listener.on_epoch_begin = functools.partial(lambda *_: heard.append(len(warnings_given)))
    vf.fit(regressor(), X, VALUES, epochs=3, callbacks=[keeper := Keeper(), listener], **FIT)
    keeper.log.close()

    assert heard == [0, 1, 1]
    assert "changed Keeper.best and Keeper.rates, which cannot be saved" in warnings_given[0]


@pytest.mark.parametrize("where", quick_cases(["Decay.rates", "the variable rates that Decay uses"], 0))
def test_a_newcomer_that_cannot_be_given_a_changed_iterator_is_refused(where):
    def script():
        rates = (0.1**power for power in range(9))

        class Decay(Nudge):
            def amount(self):
                return next(self.rates if hasattr(self, "rates") else rates)

        callback = Decay()
        if where == "Decay.rates":
            callback.rates = iter([3, 2, 1])
        vf.fit(model := regressor(), X, VALUES, epochs=3, callbacks=[callback], **FIT)
        return vf.digest(model)

    assert Relay(1)(script) == Relay()(script)  # Nothing has been taken from it yet.
    with pytest.raises(FatalError, match=f"cannot be given what training has changed in {where}") as refusal:
        Relay(2 * STEPS)(script)
    assert refusal.value.reason == "StateCannotTravel"


@pytest.mark.slow
def test_files_and_threads_that_only_one_worker_has_keep_no_newcomer_out(tmp_path, warnings_given):
    class Uploader(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.threads = [*getattr(self, "threads", []), threading.Thread()]
            self.locks = {"upload": threading.Lock()}

    def script():
        vf.fit(model := regressor(), X, VALUES, epochs=3, callbacks=[Uploader()], **FIT)
        return vf.digest(model)

    assert Relay(2 * STEPS)(script) == Relay()(script) and warnings_given == []


SCRIPT = """
import keras, pandas as pd
from tests.trainer.tensorflow.keras import noting_module

NOTED, count, table = [], 0, pd.DataFrame(columns=["epoch", "name"])
alias = table
noting_module.RECORDED.clear()

def counter():
    total = 0
    def add():
        nonlocal total
        total += 1
        return total
    return add

first, second = counter(), counter()

class Helper:
    @staticmethod
    def note():
        [NOTED.append(number) for number in range(2)]

class Noting(keras.callbacks.Callback):
    results, calls = [], 0

    def __init__(self):
        super().__init__()
        self.helper = Helper()

    def on_epoch_end(self, epoch, logs=None):
        global count, unset
        count += 1
        unset = unset + 1 if epoch else 1
        Noting.calls += 1
        self.results.append(epoch)
        self.helper.note()
        noting_module.record(1)
        noting_module.RECORDED.append(2)
        table.loc[len(table)] = [epoch, "end"]
        sizes = map(len, (self.results, NOTED, noting_module.RECORDED, table))
        amount = count + unset + Noting.calls + first() + second() * second() + sum(sizes)
        self.model.layers[0].bias.assign_add(0 * self.model.layers[0].bias + amount / 100)
"""


def test_globals_closures_class_attributes_and_data_frames_reach_a_newcomer(warnings_given):
    def script(fit=lambda *data, **options: vf.fit(*data, virtual_nodes=2, **options)):
        exec(compile(SCRIPT, __file__, "exec"), names := {"__name__": "__main__"})
        fit(model := regressor(), X, VALUES, epochs=4, callbacks=[names["Noting"]()], **SAME)
        return model.get_weights(), names["alias"].to_dict(), names["NOTED"], names["count"]

    (weights, *rest), (undisturbed, *_) = Relay(2 * STEPS, 3 * STEPS + 1)(script), Relay()(script)
    vf.init()
    stock, *stock_rest = script(lambda model, *data, **options: model.fit(*data, **options))
    assert rest == stock_rest and warnings_given == []
    for ours, again, theirs in zip(weights, undisturbed, stock, strict=True):
        np.testing.assert_array_equal(ours, again)
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def test_keras_own_callbacks_give_no_warning(warnings_given, tmp_path):
    callbacks = [
        keras.callbacks.EarlyStopping("loss", patience=5, restore_best_weights=True),
        keras.callbacks.ReduceLROnPlateau("loss"),
        keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 / (1 + epoch)),
        keras.callbacks.ModelCheckpoint(tmp_path / "best.keras", "loss", save_best_only=True),
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
    ]
    assert len(vf.fit(regressor(), X, VALUES, epochs=2, callbacks=callbacks, **FIT).epoch) == 2
    assert warnings_given == []


@pytest.mark.parametrize("value", [3, (1, 2), iter([1]), threading.Lock(), tf.constant(1)])
def test_tracking_what_cannot_be_restored_in_place_is_refused(value):
    with pytest.raises(FatalError, match=f"cannot restore a {type(value).__name__} in place"):
        vf.track(value)
