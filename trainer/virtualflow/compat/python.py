"""Learning how the script ends, for which Python has no public hook."""

import concurrent.futures.thread  # noqa: F401  Its exit hook must be registered before ours, so as to run after it.
import sys
import threading
from collections.abc import Callable
from types import TracebackType
from typing import NoReturn


def on_uncaught_exception(listener: Callable[[BaseException], object]) -> None:
    """The traceback is still printed, by whatever hook was there before."""
    print_exception = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        listener(error)
        print_exception(kind, error, trace)

    sys.excepthook = hook


def on_script_end(listener: Callable[[object], None]) -> None:
    """Calls `listener` with the argument of `sys.exit`, or None, while threads and executors can still start.

    By the time `atexit` runs they cannot. No exit hook is told the exit code, so `sys.exit` is replaced to note it.
    """
    exit_code: object = None

    def exit(code: object = None, /) -> NoReturn:
        nonlocal exit_code
        if threading.current_thread() is threading.main_thread():
            exit_code = code
        raise SystemExit(code)

    sys.exit = exit
    threading._register_atexit(lambda: listener(exit_code))  # type: ignore[attr-defined]
