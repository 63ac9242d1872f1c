"""Changes what a running frame of the script's holds, and learns how it goes on."""

import ctypes
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any


def assign_local(frame: FrameType, name: str, value: object) -> None:
    """Sets a variable of a running frame. Before Python 3.13, `f_locals` is a copy that must be written back."""
    frame.f_locals[name] = value
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def advance_count(counter: "enumerate[Any]", steps: int) -> None:
    """Adds to the index that an `enumerate` gives next, even while it waits for its item.

    It assumes that the index follows the object's header, and is read only once the item has come.
    """
    index = ctypes.c_ssize_t.from_address(id(counter) + object.__basicsize__)
    if index.value != counter.__reduce__()[1][1]:
        raise RuntimeError("This Python's enumerate cannot be moved on. Count the batches in a variable instead.")
    index.value += steps


def before_next_statement(frame: FrameType, is_unwinding: bool, action: Callable[[BaseException | None], None]) -> None:
    """Calls `action` before the frame, or a caller of it, runs another statement. What `action` raises is raised there.

    It is for a finalizer, which can neither raise an error nor see the one that unwinds the frame. If the frame
    `is_unwinding`, `action` gets that error, or None if it ends the script. Tracing is on only until then.
    """
    frames = [frame]
    while frames[-1].f_back:
        frames.append(frames[-1].f_back)
    tracer, tracers = sys.gettrace(), [each.f_trace for each in frames]

    def hear(source: FrameType, event: str, argument: Any) -> None:
        if is_unwinding and event == "return" and source.f_back:
            return
        for each, its_tracer in zip(frames, tracers, strict=True):
            each.f_trace = its_tracer
        frames.clear()
        sys.settrace(tracer)
        error = argument[1] if event == "exception" else sys.exception() if event == "line" else None
        action(error if is_unwinding else None)

    for each in frames:
        each.f_trace = hear
    sys.settrace(lambda *_: None)
