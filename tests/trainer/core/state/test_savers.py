"""A framework's objects travel once its back end has registered savers for them."""

import numpy as np
import pytest

from tests.trainer.core.state.travel import Plain, travel
from virtualflow.core.errors import FatalError
from virtualflow.core.state import savers
from virtualflow.core.state.carried_state import CarriedState
from virtualflow.core.state.flat_values import attributes_of
from virtualflow.core.state.generators import Generators
from virtualflow.core.state.tracked import TrackedObjects


class Handle:
    """It stands for an object whose state only its framework can reach."""

    def __new__(cls):
        handle = super().__new__(cls)
        STATES[id(handle)] = 0
        return handle

    def draw(self):
        STATES[id(self)] += 1
        return STATES[id(self)]


STATES = {}


class HandleSaver(savers.Saver):
    types = (Handle,)
    kind = "handle"

    def save(self, value, trained):
        return None if id(value) in trained else np.array(STATES[id(value)])

    def restore(self, contents, old):
        handle = old or Handle()
        STATES[id(handle)] = int(contents)
        return handle

    def searched(self, value):
        return []

    def is_generator(self, value):
        return True


class Callback:
    pass


@pytest.fixture(autouse=True)
def saver(monkeypatch):
    monkeypatch.setattr(savers, "_savers", [])
    monkeypatch.setattr(savers, "_callbacks", {})
    savers.register([saver := HandleSaver()], callbacks={Callback: {"trainer"}})
    return saver


class Optimizer:
    def __init__(self):
        self.handle = Handle()

    def state_dict(self):
        return {"handle": self.handle}

    def load_state_dict(self, state):
        self.handle = state["handle"]


def test_an_object_is_restored_in_place():
    _, received, before = travel(lambda owner: owner.value.draw(), Handle)
    assert received is before and received.draw() == 2


def test_an_object_within_a_state_dict_is_made_anew():
    _, received, before = travel(lambda owner: owner.value.handle.draw(), Optimizer)
    assert received is before and received.handle.draw() == 2


def test_what_another_part_holds_is_not_saved_again():
    owner = Plain(Handle())
    state = CarriedState.of(owner, {id(owner.value)})
    owner.value.draw()
    assert state.save() == {}


def test_a_kind_that_no_saver_knows_is_not_placed():
    state = CarriedState.of(owner := Plain(None), ())
    state.load({"value": ("of another framework", np.zeros(1))})
    assert (owner.value, state.give_up_pending()) == (None, ["value"])


def test_a_generator_that_a_dataset_holds_is_found_and_rewound():
    generators = Generators(dataset := Plain([Handle()]))
    saved, first = generators.save(), dataset.value[0].draw()
    generators.load(saved)
    assert dataset.value[0].draw() == first


def test_a_callback_keeps_the_attributes_that_each_worker_sets():
    callback = Callback()
    callback.trainer, callback.best = object(), 1
    assert attributes_of(callback) == {"best": 1}


def test_only_what_is_restored_in_place_can_be_tracked(saver):
    (tracked := TrackedObjects()).add(handle := Handle())
    assert list(tracked) == [handle]
    saver.restores_in_place = False
    with pytest.raises(FatalError, match="cannot restore a Handle in place"):
        tracked.add(Handle())
