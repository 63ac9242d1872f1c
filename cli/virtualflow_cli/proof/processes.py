"""The processes of one check, which have a time limit and end with it."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from virtualflow_cli.local.folder import JobFolder
from virtualflow_cli.local.processes import WorkerProcess

T = TypeVar("T")

SCRIPTS = Path(__file__).with_name("scripts")
COMMAND = (sys.executable, "-m", "virtualflow_cli")
_LOOK_SECONDS = 0.05


class Failed(Exception):
    """A check has failed. The message goes into the table."""


class Process(NamedTuple):
    """A running or ended process, and the files that it writes."""

    name: str
    child: subprocess.Popen[bytes]
    log: Path
    report: Path

    def has_ended(self) -> bool:
        return self.child.poll() is not None

    def reported(self) -> dict[str, Any]:
        """Returns all that a script has reported so far."""
        lines = self.report.read_text().split("\n")[:-1] if self.report.exists() else []
        return {name: value for line in lines for name, value in json.loads(line).items()}

    def failure(self) -> Failed:
        lines = self.log.read_text(errors="replace").strip().splitlines() or [""]
        last = next((line for line in reversed(lines) if "Error" in line), lines[-1])
        return Failed(f"{self.name} ended with code {self.child.returncode}: {last[:400]}")


class Processes:
    """Starts processes, and on exit kills what is left of them. Their logs and reports go into `folder`."""

    def __init__(self, folder: Path, seconds: float, gpu: str | None, stop: threading.Event) -> None:
        """The processes see only `gpu`, if that is given. Every wait fails after `seconds`, or once `stop` is set."""
        self.folder = folder
        self._seconds, self._deadline, self._stop = seconds, time.monotonic() + seconds, stop
        self._environment = {**os.environ, "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
        self._environment |= {"CUDA_VISIBLE_DEVICES": gpu} if gpu is not None else {}
        self._started: list[Process] = []
        self._jobs: list[JobFolder] = []

    def __enter__(self) -> Self:
        self.folder.mkdir(parents=True)
        return self

    def __exit__(self, *error: object) -> None:
        for process in self._started:
            if not process.has_ended():
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.child.pid, signal.SIGKILL)
                with contextlib.suppress(subprocess.TimeoutExpired):  # One that is stuck in the driver may never end.
                    process.child.wait(3)
        for worker in (worker for job in self._jobs for worker in WorkerProcess.adopt_all(job)):
            worker.remove()

    def start(self, name: str, words: Sequence[object], env: Mapping[str, str] | None = None) -> Process:
        """Starts a command. Its standard error goes to NAME.log, and its standard output to NAME.out.log."""
        log, report = self.folder / f"{name}.log", self.report_of(name)
        with log.open("wb") as errors, log.with_suffix(".out.log").open("wb") as output:
            child = subprocess.Popen(
                list(map(str, words)),
                env={**self._environment, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                start_new_session=True,
            )
        self._started.append(Process(name, child, log, report))
        return self._started[-1]

    def script(self, name: str, path: Path, *arguments: object, env: Mapping[str, str] | None = None) -> Process:
        """Starts a script, whose first argument is the file to report to."""
        return self.start(name, [sys.executable, path, self.report_of(name), *arguments], env)

    def report_of(self, name: str) -> Path:
        return self.folder / f"{name}.jsonl"

    def job(self) -> JobFolder:
        """Returns a folder for a local job. Its workers have sessions of their own, and are found by their records."""
        self._jobs.append(JobFolder(self.folder / f"job-{len(self._jobs)}"))
        return self._jobs[-1]

    def wait(self, condition: Callable[[], T | None], what: str) -> T:
        while not (result := condition()):
            if self._stop.wait(_LOOK_SECONDS):
                raise Failed(f"it was interrupted while waiting for {what}")
            if time.monotonic() > self._deadline:
                raise Failed(f"its {self._seconds:.0f} s ran out while waiting for {what}")
        return result

    def finish(self, process: Process) -> dict[str, Any]:
        """Waits for a process to end well, and returns what it has reported."""
        self.wait(process.has_ended, process.name)
        if process.child.returncode:
            raise process.failure()
        return process.reported()
