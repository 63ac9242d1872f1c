"""Learning where the script is and how it ends. This is the core's only use of CPython's private names."""

import concurrent.futures.thread  # noqa: F401  Its exit hook must be registered before ours, so as to run after it.
import ctypes
import gc
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType, TracebackType
from typing import Any, NoReturn, cast


def on_uncaught_exception(listener: Callable[[BaseException], object]) -> None:
    """Calls `listener` with the exception that ends the script. The hook that was there before still prints it."""
    print_exception = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        listener(error)
        print_exception(kind, error, trace)

    sys.excepthook = hook


def on_script_end(listener: Callable[[object], None]) -> None:
    """Calls `listener` with the code of the `SystemExit` that ended the script, or with None if there was none.

    The listener runs while threads can still start, which they cannot by the time `atexit` runs. The worker needs the
    code then, because it stores the job's results only after a script that ended well. Python tells no exit hook the
    code, and C's `on_exit` and the operator learn it only when the worker can do nothing more.
    """
    codes: list[object] = [None]
    _watch_exit_code(codes.append)
    threading._register_atexit(lambda: listener(codes[-1]))  # type: ignore[attr-defined]


def _watch_exit_code(hear: Callable[[object], None]) -> None:
    """Calls `hear` with the code of a `SystemExit` that leaves the main thread's outermost frame."""
    monitoring: Any = getattr(sys, "monitoring", None)
    if monitoring is None:
        return _watch_exit_code_on_python_3_11(hear)

    def on_unwind(code: object, offset: int, error: BaseException) -> None:
        is_exit = isinstance(error, SystemExit) and threading.get_ident() == threading.main_thread().ident
        if is_exit and sys._getframe(1).f_back is None:
            hear(cast(SystemExit, error).code)

    # The ids 3 and 4 are the ones that Python has not set aside for a kind of tool.
    tool = next(tool for tool in (4, 3, 5, 2, 1, 0) if monitoring.get_tool(tool) is None)
    monitoring.use_tool_id(tool, "virtualflow")
    monitoring.register_callback(tool, monitoring.events.PY_UNWIND, on_unwind)
    monitoring.set_events(tool, monitoring.events.PY_UNWIND)


def _watch_exit_code_on_python_3_11(hear: Callable[[object], None]) -> None:
    """Replaces `SystemExit.code`, which the interpreter reads as it exits, with no Python frame on the stack.

    Without `sys.monitoring`, only `sys.settrace` would see the exception, and it slows all of the script's code.
    """
    [attributes] = gc.get_referents(vars(SystemExit))
    stored = attributes["code"]

    def read(exception: SystemExit) -> object:
        code = stored.__get__(exception)
        if sys._getframe().f_back is None:
            hear(code)
        return code

    attributes["code"] = property(read, stored.__set__, stored.__delete__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))
    _make_exit_raise_an_instance()


def _make_exit_raise_an_instance() -> None:
    """Replaces `sys.exit`, which on Python 3.11 makes no exception object unless something catches it."""
    original = sys.exit

    def exit_script(code: object = None, /) -> NoReturn:
        raise SystemExit(code)

    # Changing `sys` is not enough, since a module may have done `from sys import exit`.
    # The collector does not know of the modules that were there at a `gc.freeze()`.
    modules = [each for each in list(sys.modules.values()) if issubclass(type(each), ModuleType)]
    for names in [*gc.get_referrers(original), *(object.__getattribute__(each, "__dict__") for each in modules)]:
        if isinstance(names, dict) and "__name__" in names:
            names.update({name: exit_script for name, value in list(names.items()) if value is original})


def main_stack() -> Iterator[tuple[FrameType, int]]:
    """Returns the main thread's frames with their line numbers, beginning with the innermost."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return traceback.walk_stack(frame) if frame else iter(())
