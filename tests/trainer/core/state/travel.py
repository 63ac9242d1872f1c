"""Sends an object's state through the codec to its twin, as a worker does to a newcomer."""

import itertools

from virtualflow.core import codec
from virtualflow.core.state.carried_state import CarriedState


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


def travel(change, make=lambda: None):
    sender, receiver = Plain(make()), Plain(make())
    states = CarriedState.of(sender, ()), CarriedState.of(receiver, ())
    before = receiver.value
    change(sender)
    states[1].load(codec.from_bytes(codec.to_bytes(states[0].save())))
    assert states[1].give_up_pending() == []
    return sender.value, receiver.value, before
