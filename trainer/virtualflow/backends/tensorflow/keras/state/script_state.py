"""State that belongs to the script and not to a model: its global random generators, and what it has tracked."""

import weakref
from typing import TypeVar

from virtualflow.backends.tensorflow.internals.keras_variables import global_seeds
from virtualflow.core import runtime
from virtualflow.core.codec import Tree
from virtualflow.core.errors import FatalError
from virtualflow.core.state.global_generators import GlobalGenerators
from virtualflow.core.state.tracked import TrackedObjects

T = TypeVar("T")


class ScriptRandomness:
    """The global generators as the script had them when it made a call, and gets them back after it.

    A newcomer passes finished calls with other weights, so its code between them may draw more numbers or fewer.
    """

    def __init__(self) -> None:
        self._outside = GlobalGenerators().save()

    def save(self) -> Tree:
        return {**self._outside, "keras": global_seeds().numpy()}

    def load(self, saved: Tree) -> None:
        self._outside = {name: saved[name] for name in self._outside}
        global_seeds().assign(saved["keras"])

    def hand_back(self) -> None:
        GlobalGenerators().load(self._outside)


_by_job: "weakref.WeakKeyDictionary[object, TrackedObjects]" = weakref.WeakKeyDictionary()


def tracked_objects() -> TrackedObjects:
    return _by_job.setdefault(runtime.current(), TrackedObjects())


def track(state: T) -> T:
    """Makes an object part of the training state from the next `vf` call on, and returns it.

    It needs `state_dict()` and `load_state_dict(state)`, or must be one that can be changed in place, such as a list,
    a dict, an array, a random generator, a Keras model or a plain object. All workers must track the same objects in
    the same order, outside `vf` calls.
    """
    if runtime.current().busy:
        raise FatalError("vf.track() was called during a vf call. Call it before.")
    tracked_objects().add(state)
    return state
