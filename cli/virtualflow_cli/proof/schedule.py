"""Which checks there are, and how they share the machine and the time."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from virtualflow.core import processor
from virtualflow_cli.plain_text import one_line
from virtualflow_cli.proof import job_checks, nccl_checks, speed_checks
from virtualflow_cli.proof.processes import Failed, Processes
from virtualflow_cli.proof.results import Machine, Results, Row

SHARE_OF_SPEED = 0.35
"""This much of the time is kept for timing steps, which needs the machine to itself."""
LEAST_SECONDS = 10


@dataclass(frozen=True)
class Check:
    """Some rows of the table, and what finds them."""

    key: str
    """Its name for `--only`. The first word names its log."""
    rows: Sequence[str]
    run: Callable[[Processes, Machine], Iterator[Row]]
    share: float
    """The most of the whole time that it may take."""

    @property
    def topic(self) -> str:
        return self.key.partition("-")[0]


def _bits(precision: str, compiled: bool) -> Check:
    run = partial(job_checks.equal_bits, precision=precision, compiled=compiled)
    key, name = f"bits-{precision}{'-compiled' * compiled}", job_checks.name_of_bits(precision, compiled)
    return Check(key, [name], run, 0.65 if compiled else 0.35)


def _speed(model: str) -> Check:
    names = [speed_checks.name_of(model, nodes) for nodes in speed_checks.VIRTUAL_NODES]
    return Check(f"speed-{model}", names, partial(speed_checks.step_times, model=model), 0.25)


CHECKS = (
    *(_bits(precision, compiled) for compiled in (False, True) for precision in ("float32", "bfloat16")),
    Check("audit", [job_checks.AUDIT, job_checks.REPLAY], job_checks.audit_and_replay, 0.35),
    *(Check(f"nccl-{n}", [name], partial(nccl_checks.ranks, size=n), 0.2) for n, name in nccl_checks.NAMES.items()),
    *map(_speed, speed_checks.MODELS),
)


@dataclass
class Schedule:
    """Runs checks until `deadline`, a time of the monotonic clock. A failure or a hang costs only its own rows."""

    machine: Machine
    results: Results
    work: Path
    deadline: float
    stop: threading.Event

    def run(self, checks: Sequence[Check]) -> None:
        self._seconds = self.deadline - time.monotonic()
        timed = [check for check in checks if check.topic == "speed"]
        others = sorted((check for check in checks if check not in timed), key=lambda check: -check.share)
        # A job has up to five processes, each with a context on the GPU.
        threads = min(processor.cores() // 3, self.machine.gigabytes // 5 if self.machine.gpus else len(checks))
        deadline = self.deadline - SHARE_OF_SPEED * self._seconds * bool(timed)
        with ThreadPoolExecutor(max(int(threads), 1)) as pool:
            list(pool.map(partial(self._run_one, deadline=deadline), others))
        for check in timed:
            self._run_one(check, self.deadline)

    def _run_one(self, check: Check, deadline: float) -> None:
        began, missing = time.monotonic(), list(check.rows)

        def add(row: Row) -> None:
            missing.remove(row.check)
            self.results.add(row)
            print(f"{row.check}: {row.verdict}, after {time.monotonic() - began:.0f} s", flush=True)

        if self.stop.is_set() or deadline - began < LEAST_SECONDS:
            for name in check.rows:
                add(Row(name, "not run", "the command was interrupted" if self.stop.is_set() else "no time was left"))
            return
        seconds, gpu = min(check.share * self._seconds, deadline - began), next(iter(self.machine.gpus), "")
        try:
            with Processes(self.work / check.key, seconds, gpu, self.stop) as processes:
                for row in check.run(processes, self.machine):
                    add(row)
        except Exception as error:  # Whatever goes wrong in one check, the others go on.
            cause = one_line(str(error) if isinstance(error, Failed) else repr(error))
            for name in list(missing):
                add(Row(name, "FAILED", f"{cause} (see {check.topic}.log)"))
        self.results.keep_logs(check.topic, check.key, self.work / check.key)
