"""Learning where the script is, what it imports and how it ends, for which Python has no public hook."""

import concurrent.futures.thread  # noqa: F401  Its exit hook must be registered before ours, so as to run after it.
import ctypes
import gc
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType, TracebackType
from typing import NoReturn


def on_uncaught_exception(listener: Callable[[BaseException], object]) -> None:
    """The traceback is still printed, by whatever hook was there before."""
    print_exception = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        listener(error)
        print_exception(kind, error, trace)

    sys.excepthook = hook


def on_script_end(listener: Callable[[object], None]) -> None:
    """Calls `listener` with the code of the `SystemExit` that ended the script, or None, while threads can still start.

    By the time `atexit` runs they cannot. No exit hook is told the code. But the interpreter reads the exception's
    `code` attribute as it exits, with no Python frame on the stack, so that attribute is replaced by one that listens.
    """
    exit_code: object = None
    [attributes] = gc.get_referents(vars(SystemExit))
    stored = attributes["code"]

    def read(exception: SystemExit) -> object:
        nonlocal exit_code
        code = stored.__get__(exception)
        if sys._getframe().f_back is None:
            exit_code = code
        return code

    attributes["code"] = property(read, stored.__set__, stored.__delete__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))
    _make_exit_raise_an_instance()
    threading._register_atexit(lambda: listener(exit_code))  # type: ignore[attr-defined]


def _make_exit_raise_an_instance() -> None:
    """Before Python 3.12, `sys.exit` makes no exception object unless something catches it."""
    original = sys.exit

    def exit_script(code: object = None, /) -> NoReturn:
        raise SystemExit(code)

    # Not `sys` alone: a module may have done `from sys import exit`.
    for names in gc.get_referrers(original):
        if isinstance(names, dict) and "__name__" in names:
            names.update({name: exit_script for name, value in list(names.items()) if value is original})


def main_stack() -> Iterator[tuple[FrameType, int]]:
    """The main thread's frames and their lines, from the innermost."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return traceback.walk_stack(frame) if frame else iter(())
