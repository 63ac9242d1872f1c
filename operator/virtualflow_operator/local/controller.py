"""Running a local job in the foreground."""

import asyncio
import contextlib
import signal
import sys
import time
from datetime import datetime

from virtualflow_api.job import Job
from virtualflow_api.status import Phase
from virtualflow_operator.control.credentials import job_credentials
from virtualflow_operator.control.loop import JobLoop
from virtualflow_operator.control.poll_budget import PollBudget
from virtualflow_operator.local.backend import EngineName, LocalBackend
from virtualflow_operator.local.folder import JobFolder
from virtualflow_operator.local.processes import log_path
from virtualflow_operator.local.submission import localize, submit
from virtualflow_operator.reconcile.decision import Event

LOOK_SECONDS = 0.05
STOP_SECONDS = 20


def run(job: Job, folder: JobFolder, engine: EngineName = "zeromq", echo: bool = True) -> Job:
    """Returns the job once it has ended or been interrupted. No worker is left running."""
    localize(job, folder)
    with folder.running():
        submit(job, folder)
        asyncio.run(LocalController(folder, engine, echo).run())
        return folder.read()


class LocalController:
    def __init__(self, folder: JobFolder, engine: EngineName, echo: bool) -> None:
        self._folder = folder
        self._echo = echo
        credentials = job_credentials(folder.key(), folder.read().metadata.uid)
        self._backend = LocalBackend(folder, credentials, engine, self._tell)
        self._loop = JobLoop(self._backend, credentials.token, PollBudget(poll_seconds=0.4, progress_seconds=0.3))
        self._stop_by = float("inf")
        self._echoed: dict[int, int] = {}

    async def run(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                asyncio.get_running_loop().add_signal_handler(number, self._interrupt)
        reconciling = asyncio.create_task(self._loop.run())
        try:
            await self._watch()
        finally:
            reconciling.cancel()
            await asyncio.wait([reconciling])
            self._backend.remove_all()

    async def _watch(self) -> None:
        """Does what watches do on a cluster: wakes the loop when the spec or a worker changes."""
        seen, stored, job = None, None, self._folder.read()
        while time.monotonic() < self._stop_by:
            if stored != (stored := self._folder.job_path.read_bytes()):
                job = self._folder.read()
            self._echo_chief(job)
            if job.status.finished or (job.spec.suspend and job.status.phase == Phase.SUSPENDED):
                return
            if seen != (seen := (job.metadata.generation, await self._backend.list_workers(job))):
                self._loop.wake()
            await asyncio.sleep(LOOK_SECONDS)

    def _interrupt(self) -> None:
        if self._folder.read().spec.suspend:
            self._stop_by = 0
            return
        self._stop_by = time.monotonic() + STOP_SECONDS
        self._folder.patch(suspend=True)
        self._tell(Event("Stopping", "Writing a checkpoint. Press Ctrl-C again to stop at once."))

    def _tell(self, event: Event) -> None:
        line = f"{'warning: ' if event.warning else ''}{event.reason}: {event.message}"
        with contextlib.suppress(OSError), (self._folder.logs / "events.log").open("a", encoding="utf-8") as log:
            print(f"{datetime.now():%Y-%m-%d %H:%M:%S} {line}", file=log)
        with contextlib.suppress(OSError):  # The terminal may be gone.
            print(f"[virtualflow] {line}", file=sys.stderr, flush=True)

    def _echo_chief(self, job: Job) -> None:
        """Shows one worker's output. All of it is in the logs."""
        chief = job.status.membership.chief
        shown = job.status.ledger.stand_in if chief is None else chief
        if not self._echo or shown is None:
            return
        with contextlib.suppress(OSError), log_path(self._folder, shown).open("rb") as log:
            # A chief that takes over has printed the same as the last one, up to now.
            log.seek(self._echoed.get(shown, log.seek(0, 2) if self._echoed else 0))
            sys.stdout.buffer.write(log.read())
            sys.stdout.buffer.flush()
            self._echoed[shown] = log.tell()
