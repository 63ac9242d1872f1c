"""State that belongs to the script and not to a model: its global random generators, and what it has tracked."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import TypeVar

from virtualflow.core import runtime
from virtualflow.core.codec import Tree
from virtualflow.core.errors import FatalError
from virtualflow.core.state.global_generators import GlobalGenerators
from virtualflow.core.streams import Stream
from virtualflow.core.task import Part

T = TypeVar("T")


class ScriptRandomness:
    """A part with the global generators as the script had them when it made a call, and gets them back after it.

    A newcomer skips finished calls with other weights, so its code between them may draw more numbers or fewer.
    """

    def __init__(self, of_framework: Mapping[str, Part]) -> None:
        """`of_framework` has the framework's own global generators, which are saved and loaded as they are now."""
        self._outside = GlobalGenerators().save()
        self._of_framework = of_framework

    def save(self) -> Tree:
        return self._outside | {name: part.save() for name, part in self._of_framework.items()}

    def load(self, saved: Tree) -> None:
        self._outside = {name: saved[name] for name in self._outside}
        for name, part in self._of_framework.items():
            part.load(saved[name])

    def hand_back(self) -> None:
        GlobalGenerators().load(self._outside)


_open_calls: list[ScriptRandomness] = []


@contextlib.contextmanager
def own_randomness(of_framework: Mapping[str, Part]) -> Iterator[None]:
    """Surrounds a whole `vf` call. It seeds `random` and `numpy.random` for the call, and restores them afterwards.

    A worker that joins later skips finished calls, and the script must draw the same numbers there as on the others.
    """
    job = runtime.current()
    _open_calls.append(script := ScriptRandomness(of_framework))
    try:
        Stream((job.seed, job.calls)).seed_globals()
        yield
    finally:
        _open_calls.remove(script)
        script.hand_back()


def script_randomness() -> ScriptRandomness:
    """Returns the part that holds the script's generators, for the innermost call that is within `own_randomness`."""
    return _open_calls[-1]


def track(state: T) -> T:
    """Makes an object part of the training state from the next `vf` call on, and returns it.

    It needs `state_dict()` and `load_state_dict(state)`, or must be one that can be changed in place, such as a list,
    a dict, an array, a random generator, a Keras model or a plain object. All workers must track the same objects in
    the same order, outside `vf` calls.
    """
    if runtime.current().busy:
        raise FatalError("vf.track() was called during a vf call. Call it before.")
    runtime.current().tracked.add(state)
    return state
