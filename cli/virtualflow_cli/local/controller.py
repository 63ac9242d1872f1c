"""Runs a local job in the foreground, until it ends or is interrupted."""

import asyncio
import contextlib
import math
import os
import signal
import sys
import time
from datetime import datetime

from virtualflow_api.job import Job
from virtualflow_api.messages import CHECKPOINT_MISMATCH
from virtualflow_api.open_files import raise_open_file_limit
from virtualflow_api.status import Phase
from virtualflow_cli.errors import UserError
from virtualflow_cli.local.backend import EngineName, LocalBackend
from virtualflow_cli.local.echo import ChiefEcho
from virtualflow_cli.local.folder import JobFolder
from virtualflow_cli.local.job_store import is_disk_full
from virtualflow_cli.local.locks import WAKE_SIGNAL
from virtualflow_cli.local.pace import Pace
from virtualflow_cli.local.submission import localize, never_resumes, submit
from virtualflow_cli.plain_text import with_margin
from virtualflow_cli.repeats import ShownLines
from virtualflow_operator.control.agent_client import HttpAgentClient
from virtualflow_operator.control.credentials import job_key
from virtualflow_operator.control.loop import JobLoop
from virtualflow_operator.reconcile.decision import Event

STOP_SECONDS = 20


def run(job: Job, folder: JobFolder, engine: EngineName = "zeromq", echo: bool = True) -> Job:
    """Returns the job once it has ended or been interrupted. No worker is left running."""
    localize(job, folder)
    ended = _run_once(job.model_copy(deep=True), folder, engine, echo)
    # Only a worker can tell that an interrupted job had another script or other data. That job has now ended.
    failure = ended.status.condition("Failed")
    if never_resumes(job) and failure and failure.reason == CHECKPOINT_MISMATCH:
        return _run_once(job, folder, engine, echo)
    return ended


def _run_once(job: Job, folder: JobFolder, engine: EngineName, echo: bool) -> Job:
    with contextlib.ExitStack() as running:
        try:
            running.enter_context(folder.running())
            key = folder.key()
            event = submit(job, folder)
            with contextlib.suppress(OSError):  # Only a replay needs it.
                folder.working_directory.write_bytes(os.getcwdb())
        except OSError as error:
            if not is_disk_full(error):
                raise
            raise UserError(f"The disk of {folder.path} is full. Free some space, or use another --dir.") from None
        if event:
            _tell(folder, event)
        raise_open_file_limit()  # Each worker takes a connection.
        asyncio.run(LocalController(folder, key, engine, echo).run())
        return folder.store.read()


def _tell(folder: JobFolder, event: Event, in_short: str | None = None) -> None:
    """Appends an event to the events log, and shows it on standard error, with the message `in_short` if given."""
    title = f"{'warning: ' if event.warning else ''}{event.reason}: "
    with contextlib.suppress(OSError), (folder.logs / "events.log").open("a", encoding="utf-8") as log:
        print(f"{datetime.now():%Y-%m-%d %H:%M:%S} {with_margin(title + event.message)}", file=log)
    with contextlib.suppress(OSError):  # The terminal may be gone.
        print(f"[virtualflow] {with_margin(title + (in_short or event.message))}", file=sys.stderr, flush=True)


class LocalController:
    """Runs one job's control loop, shows its events and its chief's output, and suspends it on Ctrl-C."""

    def __init__(self, folder: JobFolder, key: bytes, engine: EngineName, echo: bool) -> None:
        self._folder = folder
        self._shown = ShownLines()
        self._echo = ChiefEcho(folder, self._shown) if echo else None
        self._backend = LocalBackend(folder, job_key(key, folder.store.read().metadata.uid), engine, self._tell)
        self._pace = Pace()
        self._loop = JobLoop(self._backend, self._pace, HttpAgentClient)
        self._woken = asyncio.Event()
        self._stop_by = math.inf
        self._terminated = self._told_full = False

    async def run(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            # Under nohup, SIGHUP is ignored and has to stay so.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                asyncio.get_running_loop().add_signal_handler(number, self._interrupt)
        asyncio.get_running_loop().add_signal_handler(WAKE_SIGNAL, self._woken.set)
        reconciling = asyncio.create_task(self._loop.run())
        try:
            await self._watch()
        finally:
            reconciling.cancel()
            await asyncio.wait([reconciling])
            self._backend.remove_all()
            if self._echo:
                self._echo.end_line()

    async def _watch(self) -> None:
        """Does what watches do on a cluster: wakes the loop when the spec or a worker changes."""
        seen = None
        while time.monotonic() < self._stop_by:
            job = await self._backend.read_job()
            self._echo_chief(job)
            self._warn_of_full_disk()
            # After `virtualflow suspend` it stays, so that the job resumes with this environment and in this terminal.
            if job.status.finished or (self._stop_by < math.inf and job.status.phase == Phase.SUSPENDED):
                return
            workers = await self._backend.list_workers(job)
            if self._terminated and all(worker.exit for worker in workers):
                return
            if seen != (seen := (job.metadata.generation, workers)):
                self._pace.note_change()
                self._loop.wake()
            wanted = 0 if job.spec.suspend else job.spec.replicas
            if job.status.ledger.change or not len(workers) == job.status.replicas == wanted:
                self._pace.note_change()
            timer = asyncio.get_running_loop().call_later(self._pace.look_seconds, self._woken.set)
            await self._woken.wait()
            self._woken.clear()
            timer.cancel()

    def _interrupt(self) -> None:
        """Suspends the job at the first signal, so that it writes a checkpoint. A second signal stops it at once."""
        if self._stop_by < math.inf:
            self._stop_by = 0
            return
        self._stop_by = time.monotonic() + STOP_SECONDS
        try:
            self._folder.store.patch(suspend=True)
        except (OSError, UserError):  # With no status to store, the loop cannot arrange anything.
            self._terminated = True
            for process in self._backend.processes.values():
                process.terminate()
        self._tell(Event("Stopping", "Writing a checkpoint. Press Ctrl-C again to stop at once."))

    def _warn_of_full_disk(self) -> None:
        if self._folder.store.was_full and not self._told_full:
            self._told_full = True
            message = f"The disk of {self._folder.path} is full. Logs and history stop until you free some space."
            self._tell(Event("DiskFull", message, warning=True))

    def _tell(self, event: Event) -> None:
        _tell(self._folder, event, self._shown.shorten(event.message))

    def _echo_chief(self, job: Job) -> None:
        chief = job.status.membership.chief
        shown = job.status.ledger.acting_chief if chief is None else chief
        if self._echo and shown is not None:
            self._echo.show(shown)
