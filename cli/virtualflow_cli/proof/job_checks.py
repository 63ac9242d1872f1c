"""The checks that run jobs: equal bits through resizes and a kill, an audit, and a replay."""

import json
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence

from virtualflow_api.atomic_file import write_private_text
from virtualflow_api.status import JobStatus, Phase
from virtualflow_cli.errors import UserError
from virtualflow_cli.proof.processes import COMMAND, SCRIPTS, Failed, Processes
from virtualflow_cli.proof.results import Machine, Row
from virtualflow_operator.reconcile.audits import MISMATCH, WRONG_WORKER

VIRTUAL_NODES = 4
STEPS = 120
STEPS_IN_EACH_GROUP = 4
IDLE_STEP_SECONDS = 10
"""While a job only waits for workers to start, it takes a step so often."""
AUDIT, REPLAY = "Audit", "Replay"
_SCRIPT = SCRIPTS / "train.py"


class _SteeredJob:
    """A local job whose script takes a step only when allowed, so that it outlasts the slowest start of a worker."""

    def __init__(self, processes: Processes, flags: Sequence[object], arguments: Sequence[object]) -> None:
        self.folder, self._processes = processes.job(), processes
        self.calls = processes.folder / "calls"
        """This file grows by a byte whenever a worker runs a virtual node."""
        self._gate, self._allowed, self._allowed_at = processes.folder / "gate", 0, 0.0
        self._allow(1)
        script = [sys.executable, _SCRIPT, os.devnull, *arguments, "--gate", self._gate, "--calls", self.calls]
        run = ["run", "--dir", self.folder.path, "--virtual-nodes", VIRTUAL_NODES, *flags]
        self._controller = processes.start("virtualflow run", [*COMMAND, *run, "--", *script])
        processes.wait(self._status, "the job to be submitted")
        self.folder.store.patch(silence_seconds=600, backoff_limit=2)  # A group waits while a newcomer compiles.

    def train_as(self, workers: int) -> JobStatus:
        """Waits for a group of this size to take some steps."""
        since = None

        def look() -> JobStatus | None:
            nonlocal since
            status = self._status()
            assert status
            is_formed = status.replicas == len(status.membership.members) == workers and not status.ledger.change
            since = (status.step if since is None else since) if is_formed else None
            if since is not None and status.step >= since + STEPS_IN_EACH_GROUP:
                return status
            if is_formed or status.ledger.change or time.monotonic() > self._allowed_at + IDLE_STEP_SECONDS:
                self._allow(status.step + 2)
            return None

        return self._processes.wait(look, f"{workers} worker(s) to train")

    def wait(self, condition: Callable[[JobStatus], bool], what: str) -> None:
        self._processes.wait(lambda: (status := self._status()) and condition(status), what)

    def finish(self) -> JobStatus:
        self._allow(STEPS)
        self._processes.wait(self._controller.has_ended, "the job to end")
        if (status := self.folder.store.read().status).phase != Phase.SUCCEEDED:
            raise self._failure(status)
        return status

    def _status(self) -> JobStatus | None:
        has_ended = self._controller.has_ended()
        try:
            status = self.folder.store.read().status
        except UserError:
            if has_ended:
                raise self._controller.failure() from None
            return None
        if has_ended:
            raise self._failure(status)
        return status

    def _failure(self, status: JobStatus) -> Failed:
        if failed := status.condition("Failed"):
            return Failed(f"the job failed at step {status.step}: {failed.message[-400:]}")
        if status.finished:
            return Failed(f"the job ended too early, at step {status.step}")
        return self._controller.failure()

    def _allow(self, step: int) -> None:
        if step > self._allowed:
            self._allowed, self._allowed_at = step, time.monotonic()
            write_private_text(self._gate, str(step))


def name_of_bits(precision: str, compiled: bool) -> str:
    return f"Equal bits, {precision}{', compiled' if compiled else ''}"


def equal_bits(processes: Processes, machine: Machine, precision: str, compiled: bool) -> Iterator[Row]:
    """Trains as a plain script, and as a job that has 1, 4, 3 and 2 workers in turn, and compares the digests."""
    arguments = _arguments(machine, precision) + ["--compile"] * compiled
    plain = processes.script("python train.py", _SCRIPT, *arguments)
    job = _SteeredJob(processes, [], arguments)
    job.train_as(1)
    job.folder.store.patch(replicas=4)
    status = job.train_as(4)
    four, killed = status.workers, status.membership.chief
    chief = next(worker for worker in four if worker.chief)
    assert chief.pid
    os.kill(chief.pid, signal.SIGKILL)
    job.wait(lambda status: status.membership.chief != killed, "another chief")
    job.folder.store.patch(replicas=3)  # Any sooner, and a survivor could be the one that is let go.
    if {worker.pid for worker in job.train_as(3).workers} != {worker.pid for worker in four} - {chief.pid}:
        raise Failed("after the kill, the group was not made of the survivors")
    job.folder.store.patch(replicas=2)
    engine = job.train_as(2).engine
    status, alone = job.finish(), processes.finish(plain)
    first, last = alone["losses"]
    if not 0 < last < first:
        raise Failed(f"the model did not learn: its loss went from {first:.4g} to {last:.4g}")
    if status.digest != alone["digest"]:
        raise Failed(f"the job ended with {(status.digest or 'none')[:16]}, and the script with {alone['digest'][:16]}")
    detail = f"{alone['digest'][:16]} alone, and after 1, 4, 3 (the chief was killed) and 2 workers over {engine}"
    pauses = [resize.pause_seconds for resize in status.resizes]
    yield Row(name_of_bits(precision, compiled), "passed", detail, {"digest": status.digest, "pauseSeconds": pauses})


def audit_and_replay(processes: Processes, machine: Machine) -> Iterator[Row]:
    """Has two workers check each other at every step, and then replays one of those steps."""
    job = _SteeredJob(processes, ["--replicas", 2, "--audit-every", 1], _arguments(machine, "bfloat16"))
    together = STEPS - job.train_as(2).step
    status, calls = job.finish(), job.calls.stat().st_size
    problems = [each for name in (MISMATCH, WRONG_WORKER) if (each := status.condition(name))]
    if problems or status.wrong_workers:
        yield Row(AUDIT, "FAILED", problems[0].message if problems else "a worker was caught computing wrongly")
    elif calls < (STEPS + together) * VIRTUAL_NODES:
        yield Row(AUDIT, "FAILED", f"{calls} runs of a virtual node in {STEPS} steps are too few to check them all")
    else:
        yield Row(AUDIT, "passed", f"two workers agreed on every virtual node of the last {together} steps")

    step = STEPS - STEPS_IN_EACH_GROUP
    replay = processes.start("virtualflow replay", [*COMMAND, "replay", job.folder.path, "--step", step, "--json"])
    processes.wait(replay.has_ended, "the replay")
    if not (printed := replay.log.with_suffix(".out.log").read_text()):
        raise replay.failure()
    if not (found := json.loads(printed))["matchesRecord"]:
        differs = found["firstDifferentStep"]
        raise Failed(f"it differs from the job from step {differs} on" if differs else "the job recorded no such step")
    yield Row(REPLAY, "passed", f"steps {found['fromStep'] + 1} to {step}, in one process, match the job's record")


def _arguments(machine: Machine, precision: str) -> list[object]:
    return ["--device", "cuda" if machine.gpus else "cpu", "--precision", precision, "--steps", STEPS]
