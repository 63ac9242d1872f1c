"""State that belongs to the script and not to a model: its global random generators, and what it has tracked."""

import random
import weakref
from collections.abc import Container
from typing import Any, TypeVar

import numpy as np

from virtualflow.backends.tensorflow.internals.keras_variables import global_seeds
from virtualflow.backends.tensorflow.step.streams import GLOBAL_GENERATORS
from virtualflow.core import runtime
from virtualflow.core.codec import Tree
from virtualflow.core.errors import FatalError
from virtualflow.core.state.carried_state import CarriedState
from virtualflow.core.state.flat_values import Flattener, is_local

T = TypeVar("T")

_IN_PLACE = {"array", "variable", "variables", "seeds", "generator", "random state", "random", "state dict", "object"}
_IN_PLACE |= {"instance", "list", "set", "deque", "bounded deque", "dict", "defaultdict", "Counter", "OrderedDict"}
_IN_PLACE |= {"data frame"}


class CallRandomness:
    """`random` and `numpy.random` as they are now, which in a call is what its callbacks draw from."""

    def save(self) -> Tree:
        with GLOBAL_GENERATORS:
            version, words, spare = random.getstate()
            return {"python": (version, np.array(words, np.uint32), spare), "numpy": np.random.get_state(legacy=False)}

    def load(self, saved: Tree) -> None:
        version, words, spare = saved["python"]
        with GLOBAL_GENERATORS:
            random.setstate((version, tuple(words.tolist()), spare))
            np.random.set_state(saved["numpy"])


class ScriptRandomness:
    """The global generators as the script had them when it made a call, and gets them back after it.

    A newcomer passes finished calls with other weights, so its code between them may draw more numbers or fewer.
    """

    def __init__(self) -> None:
        self._outside = CallRandomness().save()

    def save(self) -> Tree:
        return {**self._outside, "keras": global_seeds().numpy()}

    def load(self, saved: Tree) -> None:
        self._outside = {name: saved[name] for name in self._outside}
        global_seeds().assign(saved["keras"])

    def hand_back(self) -> None:
        CallRandomness().load(self._outside)


class _Holder:
    def __init__(self, value: object) -> None:
        self.value = value


class Tracked:
    """The objects given to `vf.track`, as a part of one call's state. Workers match them by their order."""

    def __init__(self, trained: Container[int]) -> None:
        holders = _holders()
        self.ids = {id(holder.value) for holder in holders}
        self.states = [
            (f"vf.track({type(holder.value).__name__})", CarriedState.of(holder, trained)) for holder in holders
        ]

    def save(self) -> Tree:
        return [state.save() for _, state in self.states]

    def load(self, saved: Tree) -> None:
        for (_, state), theirs in zip(self.states, saved, strict=False):
            state.load(theirs)


_by_job: "weakref.WeakKeyDictionary[object, list[_Holder]]" = weakref.WeakKeyDictionary()


def _holders() -> list[_Holder]:
    return _by_job.setdefault(runtime.current(), [])


def tracked_objects() -> list[Any]:
    return [holder.value for holder in _holders()]


def track(state: T) -> T:
    """Makes an object part of the training state from the next `vf` call on, and returns it.

    It needs `state_dict()` and `load_state_dict(state)`, or must be one that can be changed in place, such as a list,
    a dict, an array, a random generator, a Keras model or a plain object. All workers must track the same objects in
    the same order, outside `vf` calls.
    """
    if runtime.current().busy:
        raise FatalError("vf.track() was called during a vf call. Call it before.")
    flat = Flattener(trained=())(state)
    if is_local(flat) or not isinstance(flat, tuple) or flat[0] not in _IN_PLACE:
        raise FatalError(
            f"vf.track() cannot restore a {type(state).__name__} in place. Put it in a list or a dict if it is a plain "
            "value, and otherwise in an object with state_dict() and load_state_dict()."
        )
    if not any(state is known for known in tracked_objects()):
        _holders().append(holder := _Holder(state))
        CarriedState.of(holder, ())
    return state
