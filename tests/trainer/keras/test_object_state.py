"""The script's own state reaches a newcomer whole, or a warning names it."""

import collections
import dataclasses
import datetime
import enum
import functools
import itertools
import pathlib
import random
import threading

import keras
import numpy as np
import pytest

import virtualflow as vf
from tests.trainer.keras import noting_module
from tests.trainer.keras.lives import Relay, through_codec
from tests.trainer.keras.parity import VALUES, X, regressor
from virtualflow import runtime
from virtualflow.errors import FatalError
from virtualflow.objects.content_hash import content_hash
from virtualflow.objects.object_state import ObjectState

FIT = {"batch_size": 16, "virtual_nodes": 2, "verbose": 0}
Best = collections.namedtuple("Best", "loss epoch")
Mode = enum.Enum("Mode", "WARM COLD")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: object


class Plain:
    def __init__(self, value):
        self.value = value


class Counting:
    def __init__(self):
        self.numbers, self.taken = itertools.count(), 0

    def take(self):
        self.taken += 1
        return next(self.numbers)

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state):
        self.numbers, self.taken = itertools.count(state["taken"]), state["taken"]


def made_in_a_function():
    @dataclasses.dataclass
    class Local:
        value: int

    return Local(3)


@pytest.fixture
def warnings_given(monkeypatch):
    given = []
    monkeypatch.setattr(runtime.Runtime, "warn", lambda self, reason, message: given.append(f"{reason}: {message}"))
    return given


def travel(change, make=lambda: None):
    sender, receiver = Plain(make()), Plain(make())
    states = ObjectState.of(sender, ()), ObjectState.of(receiver, ())
    before = receiver.value
    change(sender)
    states[1].load(through_codec(states[0].save()))
    assert states[1].give_up_pending() == []
    return sender.value, receiver.value, before


NEW_VALUES = {
    "named tuple": lambda: Best(0.5, [1]),
    "nested objects": lambda: [Plain(Plain(Frozen({"a": Plain(Best(1, 2))})))],
    "a function's class": made_in_a_function,
    "enum": lambda: {Mode.COLD: Mode.WARM},
    "mappings": lambda: [
        collections.Counter("aab"),
        collections.OrderedDict(b=1),
        collections.defaultdict(list, a=[1]),
    ],
    "deque": lambda: collections.deque([1, 2], maxlen=2),
    "values": lambda: (pathlib.Path("a/b"), datetime.datetime(2030, 1, 2, 3), datetime.timedelta(1, 2), 1j, range(3)),
    "seeds": lambda: keras.random.SeedGenerator(5),
    "generators": lambda: [np.random.Generator(np.random.Philox(1)), np.random.RandomState(2), random.Random(3)],
}


@pytest.mark.parametrize("make", NEW_VALUES.values(), ids=NEW_VALUES)
def test_a_new_value_arrives_with_its_types(make):
    def change(owner):
        owner.value = make()

    sent, received, _ = travel(change)
    assert type(received) is type(sent)
    if make is NEW_VALUES["generators"]:
        assert [each.random() for each in received] == [each.random() for each in sent]
    else:
        assert content_hash(received) == content_hash(sent) is not None


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: np.zeros(400_000), lambda owner: owner.value.fill(2)),
        (lambda: {"counts": np.zeros(3), "then": print}, lambda owner: owner.value["counts"].fill(2)),
        (lambda: keras.random.SeedGenerator(1), lambda owner: owner.value.next()),
        (keras.metrics.Mean, lambda owner: owner.value.update_state(3.0)),
        (regressor, lambda owner: owner.value.weights[1].assign(np.ones(6))),
        (lambda: keras.optimizers.schedules.CosineDecay(1.0, 5), lambda owner: setattr(owner.value, "alpha", 0.5)),
        (Counting, lambda owner: owner.value.take()),
    ],
)
def test_a_change_in_place_arrives_in_the_object_that_the_script_holds(make, change):
    sent, received, before = travel(change, make)
    assert received is before
    assert content_hash(received) == content_hash(sent) != content_hash(make())


def test_a_replaced_array_does_not_overwrite_the_one_before():
    _, received, before = travel(lambda owner: setattr(owner, "value", np.ones(3)), lambda: np.zeros(3))
    assert (received.tolist(), before.tolist()) == ([1, 1, 1], [0, 0, 0])


def test_unchanged_data_stays_behind():
    owner = Plain((np.zeros(400_000), threading.Lock()))
    assert ObjectState.of(owner, ()).save() == {}


def test_a_checkpoint_cannot_make_an_object_of_a_library():
    owner = Plain(None)
    state = ObjectState.of(owner, ())
    state.load({"value": ("instance", ["subprocess:Popen", {"pid": 1}])})
    assert (owner.value, state.give_up_pending()) == (None, ["value"])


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


@pytest.mark.parametrize("make", [Seeded, WithStateDict, Shadowing, tracking])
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
    losses, heard = [], []

    class Keeper(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.log, self.lock = (tmp_path / "log").open("w"), threading.Lock()
            self.rates = (0.1**power for power in range(9))

        def on_epoch_end(self, epoch, logs=None):
            self.log.write(str(next(self.rates)))
            self.best = keras.models.clone_model(self.model)
            losses.append(logs["loss"])

    listener = keras.callbacks.LambdaCallback()
    listener.on_epoch_begin = functools.partial(lambda *_: heard.append(len(warnings_given)))
    vf.fit(regressor(), X, VALUES, epochs=3, callbacks=[keeper := Keeper(), listener], **FIT)
    keeper.log.close()

    assert heard == [0, 2, 2]
    assert "in Keeper.rates or Keeper.best or the variable losses that Keeper uses." in warnings_given[0]
    assert "the variable heard that LambdaCallback uses" in warnings_given[1]


NOTED = []


def note(value):
    NOTED.append(value)


class Noting(keras.callbacks.Callback):
    results = []  # noqa: RUF012

    def __init__(self, way):
        super().__init__()
        self.way, self.helper = way, Helper()

    def on_epoch_end(self, epoch, logs=None):
        self.way(self)


class Helper:
    @staticmethod
    def note():
        [NOTED.append(number) for number in range(2)]


@pytest.mark.parametrize(
    ("way", "variable"),
    [
        (lambda callback: callback.results.append(1), "Noting.results"),
        (lambda callback: note(1), "NOTED"),
        (lambda callback: callback.helper.note(), "NOTED"),
        (lambda callback: noting_module.record(1), "RECORDED"),
        (lambda callback: noting_module.RECORDED.append(1), "tests.trainer.keras.noting_module.RECORDED"),
    ],
)
def test_state_in_a_class_or_behind_a_helper_is_named_too(way, variable, warnings_given):
    vf.fit(regressor(), X, VALUES, callbacks=[Noting(way)], **FIT)
    [warning] = warnings_given
    assert f"changed in the variable {variable} that Noting uses." in warning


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


@pytest.mark.parametrize("value", [3, (1, 2), iter([1]), threading.Lock()])
def test_tracking_what_cannot_be_restored_in_place_is_refused(value):
    with pytest.raises(FatalError, match=f"cannot restore a {type(value).__name__} in place"):
        vf.track(value)
