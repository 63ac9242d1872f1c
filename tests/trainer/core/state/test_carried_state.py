import collections
import dataclasses
import datetime
import enum
import itertools
import pathlib
import random
import threading

import numpy as np
import pytest

from tests.trainer.core.state.travel import Counting, Plain, travel
from virtualflow.core.state.carried_state import CarriedState
from virtualflow.core.state.content_hash import content_hash

Best = collections.namedtuple("Best", "loss epoch")
Mode = enum.Enum("Mode", "WARM COLD")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: object


def made_in_a_function():
    @dataclasses.dataclass
    class Local:
        value: int

    return Local(3)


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
    assert CarriedState.of(owner, ()).save() == {}


def test_a_checkpoint_cannot_make_an_object_of_a_library():
    owner = Plain(None)
    state = CarriedState.of(owner, ())
    state.load({"value": ("instance", ["subprocess:Popen", {"pid": 1}])})
    assert (owner.value, state.give_up_pending()) == (None, ["value"])


@pytest.mark.parametrize(
    "make",
    [
        itertools.count,
        lambda: itertools.count(0.5),
        lambda: itertools.cycle("abc"),
        lambda: itertools.repeat(1, 9),
        lambda: itertools.islice(itertools.repeat(1), 9),
        lambda: itertools.chain([1, 2], [3, 4, 5]),
        lambda: itertools.product("abc", "de"),
    ],
)
def test_an_iterator_of_itertools_shows_how_far_it_has_got(make):
    ours, theirs = make(), make()
    for _ in range(5):
        assert (before := content_hash(ours)) == content_hash(theirs) is not None
        next(ours), next(theirs)
        assert content_hash(ours) != before
