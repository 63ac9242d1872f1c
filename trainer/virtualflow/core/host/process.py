"""A worker's process: its signals, its exit, and the outcome that it leaves for the operator."""

import contextlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from virtualflow.core.errors import FatalError, printable
from virtualflow.core.host import interpreter
from virtualflow.core.own_code import innermost_line
from virtualflow_api.messages import MAX_ERROR, MAX_OUTCOME_BYTES, Outcome, Verdict


class Process:
    """Hears SIGTERM and the script's end, and writes one `Outcome` as the container's termination message."""

    def __init__(self, outcome_path: str) -> None:
        self.outcome: Outcome | None = None
        self._outcome_path = Path(outcome_path)
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._terminated = False

    def catch_exceptions(self) -> None:
        """Makes an uncaught exception the outcome."""
        interpreter.on_uncaught_exception(lambda error: self.record(outcome_of(error)))

    def listen(self, on_sigterm: Callable[[], None], on_script_end: Callable[[object], None]) -> None:
        """Runs `on_sigterm` on its own thread, and `on_script_end` with the exit code unless there is an outcome."""
        self._hear_sigterm(on_sigterm)

        def on_exit(exit_code: object) -> None:
            if os.getpid() != self._pid or self.outcome:
                return
            try:
                on_script_end(exit_code)
            except Exception as error:
                traceback.print_exc()
                self.exit(outcome_of(error))

        interpreter.on_script_end(on_exit)

    def script_line(self) -> str | None:
        """Returns the line that the script has reached. Any thread may call this."""
        return innermost_line(interpreter.main_stack())

    def record(self, outcome: Outcome) -> bool:
        """Writes the termination message unless there is one already, and returns whether it did."""
        with self._lock:
            if self.outcome or os.getpid() != self._pid:
                return False
            self.outcome = outcome
            if outcome.progress and len(outcome.to_json().encode()) > MAX_OUTCOME_BYTES:
                outcome.progress.metrics = {}
            while len(outcome.to_json().encode()) > MAX_OUTCOME_BYTES:
                outcome.message = outcome.message[100:]
            # The file is overwritten in place, since its own blocks may be the only room on a full disk.
            with (
                contextlib.suppress(OSError),
                open(os.open(self._outcome_path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file,
            ):
                file.write(outcome.to_json().encode())
                file.truncate()
            return True

    def exit(self, outcome: Outcome) -> NoReturn:
        """Records the outcome and ends the process at once. Any thread may call this.

        The rest of the script must not run, and its `finally` blocks must not take this for the end of training.
        """
        if not self.record(outcome) and threading.current_thread() is not threading.main_thread():
            sys.exit()  # The script has ended by itself, and its exit code counts. This ends only the thread.
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        os._exit(exit_code_of(outcome, self._terminated))

    def _hear_sigterm(self, on_sigterm: Callable[[], None]) -> None:
        # Python runs a handler on the main thread, which may be in native code for a long time. A pipe is quicker.
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.signal(signal.SIGTERM, lambda number, frame: None)
        signal.set_wakeup_fd(writer)

        def listen() -> None:
            while os.read(reader, 1)[0] != signal.SIGTERM:
                pass
            self._terminated = True
            on_sigterm()

        def forget() -> None:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

        os.register_at_fork(after_in_child=forget)
        threading.Thread(target=listen, name="virtualflow-sigterm", daemon=True).start()


def exit_code_of(outcome: Outcome, terminated: bool) -> int:
    """After SIGTERM a pod must not look as if it had succeeded, or Kueue would take no replacement for it."""
    if outcome.verdict != Verdict.LEFT:
        return 1
    return 128 + signal.SIGTERM if terminated else 0


def outcome_of(error: BaseException) -> Outcome:
    """Describes an error for the operator, which retries after any error but a `FatalError`."""
    if isinstance(error, FatalError):
        line = innermost_line(reversed(list(traceback.walk_tb(error.__traceback__))))
        message = printable(str(error)[:2500] + (f" (at {line})" if line else ""))
        return Outcome(verdict=Verdict.FATAL, reason=error.reason, message=message[:MAX_OUTCOME_BYTES])
    text = printable("".join(traceback.format_exception(error)))
    summary = printable("".join(traceback.format_exception_only(error))).strip()
    return Outcome(verdict=Verdict.CRASHED, error=summary[:MAX_ERROR], message=text[-MAX_OUTCOME_BYTES:])
