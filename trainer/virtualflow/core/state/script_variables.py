"""The variables that the script's own loop changes. They reach a newcomer, or the job stops and names them."""

import copy
import functools
import inspect
import math
import pathlib
from collections.abc import Callable, Collection, Iterator, Mapping
from types import FrameType
from typing import Any, NoReturn

from virtualflow.core import codec
from virtualflow.core.codec import Tree
from virtualflow.core.errors import FatalError
from virtualflow.core.internals.bytecode import program_of
from virtualflow.core.internals.frames import assign_local
from virtualflow.core.own_code import is_own_file
from virtualflow.core.state.bulk_data import bulk_checksum
from virtualflow.core.state.carried_state import REASON
from virtualflow.core.state.flat_values import is_only_local
from virtualflow.core.state.for_statement import ForStatement, stack
from virtualflow.core.state.object_state import VARIABLE, ObjectState
from virtualflow.core.state.outside_variables import UNSET, Place, Reach, places_named

_HELD = "\0held "
"""The prefix of the text that stands for an object which another part of the state holds."""
_SMALL_BYTES = 1 << 16


def reach_of(loop: ForStatement, objects: Collection[object]) -> Reach:
    """Returns all that a loop's body can get at, through its variables and the script's own functions and classes."""
    frame = loop.frame
    if not is_own_file(frame.f_code.co_filename):
        return Reach(objects)
    read, written, attribute_names = loop.program.names(loop.program.body(loop.offset))
    own = _local_names(frame)
    places = [_local(frame, name, name) for name in sorted((read | written) & own)]
    reached = list(places_named(frame.f_globals, read - own, written - own, attribute_names, places))
    # What an earlier loop has left in a variable that nobody will read is not there on a worker that has skipped it.
    reach = Reach(
        [*(each for each in reached if _is_live(each, loop, loop.offset)), *objects], written, attribute_names
    )
    reach.places |= {each.name: each for each in reached if each.name not in reach.places}
    return reach


class ScriptVariables(ObjectState):
    """The globals and locals that a loop uses, and the objects that the script has named as its state.

    A variable counts only where the code may still read it, and is saved only if it has changed since the loop began.
    A value that cannot be saved is described, and a worker that loads the description must have made an equal one.
    """

    def __init__(self, loop: ForStatement, reach: Reach, objects: Mapping[str, Any], held: Mapping[str, Any]) -> None:
        """`objects` are restored in place. `held` has the objects that other parts save, and that all workers have."""
        self._loop, self._objects, self._held = loop, objects, held
        self._places = {VARIABLE + name: place for name, place in reach.places.items()}
        self._frames: list[FrameType] = []
        self._large: set[str] = set()
        self._left_out: Collection[str] = ()
        self._of_pass: dict[str, object] = {}
        self.trained = {id(value): name for name, value in reversed(list(held.items()))}
        self._bulk = {
            name: its for name, value in self._values().items() if (its := bulk_checksum(value, self.trained))
        }
        self._large |= self._bulk.keys()
        super().__init__(self, self.trained, math.inf)
        self.set_baseline(())

    def stand_in(self, frame: FrameType) -> None:
        """Notes where the script waits: in the loop's own frame, or in a function that the loop has called."""
        callers = stack(frame)
        self._frames = list(iter(lambda: next(callers, self._loop.frame), self._loop.frame))

    def save(self) -> dict[str, Tree]:
        return {"values": super().save(), "needs": self._needs(self._baseline or {})}

    def load(self, saved: dict[str, Tree]) -> None:
        """Raises `FatalError` if this worker lacks a value that could not be saved."""
        super().load(saved["values"])
        lacking = [name for name, flat in self._pending.items() if not is_only_local(flat) and self._counts(name)]
        self.give_up_pending()
        ours = self._prerequisites() if saved["needs"] else {}
        lacking += [name for name, need in saved["needs"].items() if self._counts(name) and need != ours.get(name)]
        if lacking:
            self._refuse(lacking)

    def save_small(self) -> dict[str, Tree]:
        """Returns those changed values that are cheap to keep, for `rewind`."""
        self._large |= self._checksums.keys() - self._first.keys()
        self._left_out = self._large
        try:
            changed = self._changed()
        finally:
            self._left_out = ()
        self._large |= {name for name, flat in changed.items() if codec.size(flat) > _SMALL_BYTES}
        small = {name: flat for name, flat in changed.items() if name not in self._large}
        return {"values": copy.deepcopy(small), "large": sorted(self._large)}

    def rewind(self, small: dict[str, Tree] | None, later: dict[str, Tree]) -> None:
        """Loads what `save_small` has returned, and takes what that lacks from a later `save`. It refuses nothing."""
        values = later["values"]
        if small:
            values = {name: flat for name, flat in values.items() if name in small["large"]} | small["values"]
        super().load(values)
        self.give_up_pending()

    def note_pass(self) -> None:
        """Notes what the script has made before an inner loop, as a newcomer does again on its way there."""
        self._of_pass = self._prerequisites()

    def check(self, is_in_pass: bool) -> None:
        """Raises `FatalError` if a newcomer could not be given the variables as they are now."""
        if changed := self._needs(self._of_pass if is_in_pass else self._baseline or {}):
            self._refuse(changed)
        for name in sorted(self._loop.computed_from_chief()):
            place = self._live_places().get(VARIABLE + name)
            # An object, such as a writer or a progress bar, stays with its worker in any case.
            if place and type(place.value) in (bool, int, float, str) and self._counts(VARIABLE + name):
                raise FatalError(
                    f"{self._loop.line}: The loop computes {name} from vf.is_chief() and keeps it for a later batch "
                    "or epoch. A worker that joins would be given another worker's value, and a new chief would keep "
                    "its old one. Call vf.is_chief() where you use it.",
                    REASON,
                )

    def observed(self) -> dict[str, Tree]:
        """Returns the changed values that should be equal in any two runs. A float may have come from a clock."""
        changed = self._changed().items()
        return {
            name: flat
            for name, flat in changed
            if name in self._objects or not any(isinstance(leaf, float | str) for _, leaf in codec.leaves(flat))
        }

    def _needs(self, known: Mapping[str, object]) -> dict[str, object]:
        changed = {name: need for name, need in self._prerequisites().items() if need and need != known.get(name)}
        return {name: need for name, need in changed.items() if self._counts(name)}

    def _refuse(self, names: Collection[str]) -> NoReturn:
        raise FatalError(
            f"{self._loop.line}: The loop changes {' and '.join(dict.fromkeys(names))}, which cannot be given to a "
            "worker that joins or resumes the job. Keep such state as plain values, tensors, arrays or a state_dict(), "
            "or make the object before the loop and change it in place.",
            REASON,
        )

    def _counts(self, name: str) -> bool:
        """Returns whether a newcomer needs this value. Some only seem to be needed, since a function names them."""
        if not (place := self._live_places().get(name)):
            return name in self._objects
        loop = self._loop
        frame = next((each for each in (*self._frames, loop.frame) if _belongs_to(place, each)), None)
        if frame is None:
            return True
        program = program_of(frame.f_code)
        offset = program.instruction(frame.f_lasti).offset if loop.is_running() else loop.offset
        if (read := program.read_before_rewriting(place.key[1], offset)) is None:
            return True
        values = [frame.f_locals.get(each, frame.f_globals.get(each)) for each in read]
        return any(each.name == place.key[1] for each in Reach(values).places.values())

    def _live_places(self) -> dict[str, Place]:
        loop = self._loop
        offset = loop.frame.f_lasti if loop.is_running() else loop.offset
        places = {name: place for name, place in self._places.items() if _is_live(place, loop, offset)}
        if self._frames:
            known = {id(value) for place in places.values() if _is_mutable(value := place.read())}
            places |= {VARIABLE + each.name: each for each in self._inner_places() if id(each.value) not in known}
        return places

    def _inner_places(self) -> Iterator[Place]:
        for frame in self._frames or ():
            code, program = frame.f_code, program_of(frame.f_code)
            for name in sorted(_local_names(frame)) if is_own_file(code.co_filename) else ():
                place = _local(frame, name, f"{name} in {code.co_name}()")
                # A newcomer passes such an argument itself, and it may be that worker's own, as a path is.
                is_setting = name not in program.written and isinstance(place.value, str | bool | pathlib.PurePath)
                if program.is_live(name, frame.f_lasti) and not is_setting:
                    yield place

    def _values(self) -> dict[str, Any]:
        values, named = dict(self._objects), set(map(id, self._objects.values()))
        for name, place in self._live_places().items():
            value = place.read()
            if id(value) in self.trained:
                values[name] = _HELD + self.trained[id(value)]  # type: ignore[index]
            elif id(value) in named:
                values[name] = _HELD + next(label for label, each in self._objects.items() if each is value)
            elif value is not UNSET and not inspect.ismodule(value):
                values[name] = value
        return {name: value for name, value in values.items() if name not in self._left_out}

    def _values_to_flatten(self) -> dict[str, Any]:
        """Leaves out large data that is as it was when the loop began."""
        return {
            name: value
            for name, value in self._values().items()
            if name not in self._bulk or self._bulk[name] != bulk_checksum(value, self.trained)
        }

    def _assign(self, name: str, value: Any) -> bool:
        if name in self._objects:
            return value is self._objects[name]
        if isinstance(value, str) and value.startswith(_HELD):
            value = {**self._held, **self._objects}.get(value.removeprefix(_HELD), UNSET)
        if value is UNSET or not (place := self._live_places().get(name)):
            return False
        place.assign(value)
        return True


def _is_mutable(value: object) -> bool:
    return not (value is None or value is UNSET or isinstance(value, bool | int | float | str | bytes | tuple))


def _local_names(frame: FrameType) -> set[str]:
    code = frame.f_code
    is_function = code.co_flags & inspect.CO_OPTIMIZED
    return {*code.co_varnames, *code.co_cellvars, *code.co_freevars} if is_function else set()


def _local(frame: FrameType, name: str, shown: str) -> Place:
    read: Callable[[], Any] = lambda: frame.f_locals.get(name, UNSET)  # noqa: E731
    return Place(shown, read, (id(frame), name), functools.partial(assign_local, frame, name))


def _is_live(place: Place, loop: ForStatement, offset: int) -> bool:
    return not _belongs_to(place, loop.frame) or loop.program.is_live(place.key[1], offset)


def _belongs_to(place: Place, frame: FrameType) -> bool:
    """Returns whether the frame's own bytecode shows where the variable is read."""
    is_module = not frame.f_code.co_flags & inspect.CO_OPTIMIZED
    return place.key[0] == id(frame.f_globals if is_module else frame)
