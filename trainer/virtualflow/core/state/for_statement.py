"""The script's `for` statement that draws from one of our iterators, and whether a newcomer can enter it midway."""

import gc
import inspect
import itertools
import os
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, GeneratorType
from typing import Any, NamedTuple, Self, TypeVar

from virtualflow.core.internals.bytecode import program_of
from virtualflow.core.internals.frames import advance_count
from virtualflow.core.state.loop_source import computed_from_chief, obstacle_in

_PROGRESS_BARS = {"tqdm", "rich", "fastprogress", "alive_progress"}
_WRAPPERS = {enumerate, zip, map, filter, GeneratorType} | {x for x in vars(itertools).values() if isinstance(x, type)}
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR

T = TypeVar("T")

_known: dict[object, Any] = {}
"""What has been found out about each statement, since looking takes a scan of all objects."""


class Site(NamedTuple):
    """Where an iterator was made. It does not keep the frame alive."""

    frame: int
    offset: int

    @classmethod
    def of(cls, caller: FrameType) -> Self:
        frame = _past_progress_bars(caller)[0]
        return cls(id(frame), program_of(frame.f_code).instruction(frame.f_lasti).offset)


class ForStatement:
    """The code that is asking an iterator for an item. That is a `for` statement if `is_loop`."""

    def __init__(self, caller: FrameType) -> None:
        """`caller` is the frame that has called `__next__`. A progress bar's frames are passed over."""
        self.frame, bars = _past_progress_bars(caller)
        self._bars = set(map(id, bars))
        self.program = program_of(self.frame.f_code)
        self.instruction = self.program.instruction(self.frame.f_lasti)
        self.offset = self.instruction.offset
        self.is_loop = self.instruction.opname == "FOR_ITER"
        self.line = f"{os.path.basename(self.frame.f_code.co_filename)}:{self.frame.f_lineno}"

    def is_same_as(self, other: "ForStatement") -> bool:
        return self.frame is other.frame and self.offset == other.offset

    def is_running(self) -> bool:
        """Returns whether this thread is within the loop."""
        is_within = self.program.instruction(self.frame.f_lasti).offset in self.program.body(self.offset)
        return is_within and any(each is self.frame for each in stack(inspect.currentframe()))

    def is_unwinding(self) -> bool:
        """Tells the iterator's finalizer whether an exception is leaving the loop, and not `break` or `return`."""
        return self.program.instruction(self.frame.f_lasti).opname != "POP_TOP"

    def obstacle(self, iterator: object, made: Site, may_be_kept: bool = True) -> str | None:
        """Names what keeps a worker from starting the loop at a later item, or returns None.

        A worker can be given variables, but not what the interpreter or another iterator has counted so far.
        """
        key = "obstacle", made.frame == id(self.frame) and made.offset, may_be_kept
        return self._once(key, lambda: self._find_obstacle(iterator, made, may_be_kept))

    def is_zipped(self, iterator: object, made: Site) -> bool:
        return self._once(("zip", made.offset), lambda: zip in map(type, self._around(iterator, made)))

    def skip(self, iterator: object, made: Site, items: int) -> None:
        """Makes each `enumerate` around the iterator count so many items that it has not seen."""
        wrappers = self._around(iterator, made) if items else []
        if items and not (wrappers or self._is_direct(made)):
            gc.unfreeze()  # The script has hidden them from the collector.
            wrappers = self._around(iterator, made)
        for wrapper in wrappers:
            if type(wrapper) is enumerate:
                advance_count(wrapper, items)

    def source_obstacle(self) -> str | None:
        """Explains a statement in the loop at which workers would part, or returns None."""
        return obstacle_in(*self._source())

    def computed_from_chief(self) -> set[str]:
        """Returns the variables that the loop computes from `vf.is_chief()`, which differ from worker to worker."""
        return computed_from_chief(*self._source())

    def _source(self) -> tuple[CodeType, str, int]:
        code, positions = self.frame.f_code, self.instruction.positions
        return code, code.co_filename, (positions and positions.lineno) or 0

    def _once(self, question: object, find: Callable[[], T]) -> T:
        if (key := (self.program, self.offset, question)) not in _known:
            _known[key] = find()
        answer: T = _known[key]
        return answer

    def _is_direct(self, made: Site) -> bool:
        """Returns whether the statement itself has made the iterator, so that nothing can lie between them."""
        before = {each.opname for each in self.program.between(made.offset, self.offset)} - {"EXTENDED_ARG"}
        return made.frame == id(self.frame) and before == {"GET_ITER"}

    def _find_obstacle(self, iterator: object, made: Site, may_be_kept: bool) -> str | None:
        if not self.is_loop:
            return "next() or another function"
        if self.frame.f_code.co_flags & _SUSPENDS:
            return "a generator"
        if self.program.is_comprehension(self.offset):
            return "a comprehension"
        kept = "an iterator that is kept in a variable"
        if made.frame != id(self.frame) or made.offset > self.offset:
            return kept
        before = self.program.between(made.offset, self.offset)
        if any(each.opname.startswith("STORE_") for each in before) and (
            not may_be_kept or self.program.may_repeat(made.offset, self.offset)
        ):
            return kept
        wrappers = self._around(iterator, made)
        for wrapper in wrappers:
            is_zip = type(wrapper) is zip and all(
                type(each) is type(iterator) or any(each is known for known in wrappers) for each in _sources(wrapper)
            )
            if not (is_zip or type(wrapper) in (enumerate, GeneratorType)):
                return f"{type(wrapper).__name__}()"
        ids = set(map(id, wrappers))
        return kept if not may_be_kept and any(id(each) in ids for each in self.frame.f_locals.values()) else None

    def _around(self, iterator: object, made: Site) -> list[Any]:
        """Returns the iterators through which the items pass. Only the garbage collector knows of them."""
        if self._is_direct(made):
            return []
        candidates = [each for each in gc.get_objects() if type(each) in _WRAPPERS]
        running = [each for each in candidates if type(each) is GeneratorType and each.gi_running]
        chain = [iterator, *(each for each in running if id(each.gi_frame) in self._bars)]
        candidates = [each for each in candidates if type(each) is not GeneratorType]
        for inner in chain:
            outer = (each for each in candidates if any(source is inner for source in _sources(each)))
            chain += [each for each in outer if not any(each is known for known in chain)]
        return chain[1:]


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """Yields the frame and then its callers."""
    while frame:
        yield frame
        frame = frame.f_back


def _past_progress_bars(frame: FrameType) -> tuple[FrameType, list[FrameType]]:
    bars = []
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _PROGRESS_BARS:
        bars.append(frame)
        frame = frame.f_back
    return frame, bars


def _sources(wrapper: object) -> list[Any]:
    """Returns the iterators that a built-in one draws from. `zip` and `map` hold theirs in a tuple."""
    held = gc.get_referents(wrapper)
    return list(next(each for each in held if type(each) is tuple)) if type(wrapper) in (zip, map) else held
