"""Implements a contender's side of a race: the process takes its cores, and then trains only when it is its turn."""

import fcntl
import itertools
import json
import os
import resource
import select
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any


def take_slot(folder: Path, cores_each: int, shared_from: int | None = None) -> int:
    """Returns the first slot that no living process holds. With `cores_each`, it pins this process to its cores."""
    for slot in itertools.count():
        try:
            fcntl.flock(os.open(folder / f"slot.{slot}", os.O_CREAT), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            continue
        cores = sorted(os.sched_getaffinity(0))
        if cores_each:
            first = cores_each * (slot if shared_from is None else min(slot, shared_from))
            os.sched_setaffinity(0, [cores[(first + index) % len(cores)] for index in range(cores_each)])
        return slot
    raise AssertionError


def with_the_others(prepare: Callable[..., None], folder: Path, slot: int) -> Callable[..., None]:
    """Makes a job's workers ready at once. A group that formed early would wait for its turn, and admit nobody."""

    def prepare_and_wait(*arguments: object) -> None:
        prepare(*arguments)
        (folder / f"prepared.{slot}").touch()
        while len(list(folder.glob("prepared.*"))) < int(os.environ["PROCESSES"]):
            time.sleep(0.05)

    return prepare_and_wait


def log_step(folder: Path, step: int) -> None:
    """Notes when a step ended, for `benchmarks.pauses`."""
    with (folder / f"steps.{os.getpid()}").open("a") as file:
        print(step, time.time(), file=file)


def log_usage(folder: Path, step: int) -> None:
    """Notes this process's processor time and page faults so far, for `benchmarks.pauses`."""
    with (folder / f"usage.{os.getpid()}").open("a") as file:
        print(step, time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_minflt, file=file)


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


class Turns:
    """Times a process's turns, and makes it wait between them.

    Create it just before training starts. Call `begin` and `end` around each turn's steps.
    """

    def __init__(self, folder: Path, slot: int, steps: int) -> None:
        self.result: dict[str, object] = {}
        self._folder, self._slot, self._steps = folder, slot, steps
        self._idle_megabytes = peak_megabytes()
        self._turn = 0
        # It waits on a pipe, because contenders that polled would take time from the one whose turn it is.
        os.mkfifo(bell := folder / f"bell.{slot}.{os.getpid()}")
        self._bell = os.open(bell, os.O_RDWR)
        self._started = time.perf_counter()

    def begin(self) -> dict[str, Any]:
        """Reports the previous turn, waits for the next, and returns the setting in which to train in it.

        The report comes only now, so that whatever follows a turn does not run during another contender's.
        """
        self.result.setdefault("start_seconds", time.perf_counter() - self._started)
        self.result["megabytes"] = peak_megabytes() - self._idle_megabytes
        draft = self._folder / f"draft.{self._slot}"
        draft.write_text(json.dumps(self.result))
        draft.rename(self._folder / f"result.{self._turn}.{self._slot}")
        self._turn += 1
        setting = json.loads(os.read(self._bell, select.PIPE_BUF))
        self._started, self._used = time.perf_counter(), time.process_time()
        return setting

    def end(self) -> None:
        self.result["step_seconds"] = (time.perf_counter() - self._started) / self._steps
        self.result["cpu_seconds"] = (time.process_time() - self._used) / self._steps
