"""What a worker does when its script has ended. A job succeeds only once all its results are stored."""

import contextlib
import io
import logging
from collections.abc import Callable
from dataclasses import dataclass

import tenacity

from virtualflow.core.checkpoint import format
from virtualflow.core.checkpoint.resumption import make_checkpoint
from virtualflow.core.checkpoint.store import name_of
from virtualflow.core.checkpoint.writer import CheckpointWriter
from virtualflow.core.errors import printable
from virtualflow.core.host.host import Host
from virtualflow.core.host.reporter import Reporter
from virtualflow.core.host.state_machine import StateMachine
from virtualflow.core.output.job_output import JobOutput
from virtualflow.core.protocol.journal import Journal
from virtualflow.core.storage.retry import BACKOFF, MAX_DELAY_SECONDS, OUTAGE_SECONDS
from virtualflow_api.messages import CHECKPOINT_FAILED, MAX_TEXT, OUTPUT_NOT_STORED, Outcome, Verdict

log = logging.getLogger(__name__)

LEAST_ATTEMPTS = 5
"""A last write is tried this often even if its error looks lasting, since someone may yet free up space."""
KEEPER_START_SECONDS = 15
"""A keeper's pod runs for a moment before it listens, so a refusal within this time causes no warning."""


@dataclass
class LastWrites:
    """Stores the output folder and the last checkpoint, or hands them to the keeper if the job has no storage."""

    host: Host
    machine: StateMachine
    journal: Journal
    reporter: Reporter
    output: JobOutput
    writer: CheckpointWriter | None

    def store_output(self) -> None:
        self._insist(self.output.finish, OUTPUT_NOT_STORED, self.output)

    def store_checkpoint(self) -> None:
        if not (writer := self.writer):
            self._hand_to_keeper()
        elif self.journal.records:
            self._insist(lambda: writer.write_last(make_checkpoint(self.journal)), CHECKPOINT_FAILED, writer)

    def _insist(self, write: Callable[[], bool], reason: str, writer: CheckpointWriter | JobOutput) -> None:
        """Repeats `write` until it succeeds, or else crashes the worker, which leaves the files to another."""
        clock = self.host.clock
        deadline = clock.now() + OUTAGE_SECONDS

        def gives_up(attempt: tenacity.RetryCallState) -> bool:
            return attempt.attempt_number >= LEAST_ATTEMPTS and not (writer.is_cut_off and clock.now() < deadline)

        has_failed = tenacity.retry_if_not_result(bool)
        with contextlib.suppress(tenacity.RetryError):
            tenacity.Retrying(sleep=clock.sleep, wait=BACKOFF, retry=has_failed, stop=gives_up)(write)
            return
        message = printable(f"The script has ended, but its results are not stored. {writer.failure}")[:MAX_TEXT]
        log.error(message)
        self.host.process.exit(Outcome(verdict=Verdict.CRASHED, reason=reason, message=message))

    def _hand_to_keeper(self) -> None:
        """Keeps trying until the keeper has the results, since nobody else may. Only the job's deadlines end this."""
        machine, clock = self.machine, self.host.clock
        folders = {"output": self.output.copy.path} if self.output.copy.versions() else {}
        if not (machine.life.needs_keeper and (folders or self.journal.records)):
            return
        self.reporter.note_progress()
        self.reporter.update(has_results=True)
        files = {}
        if self.journal.records:
            format.write(file := io.BytesIO(), checkpoint := make_checkpoint(self.journal))
            files[f"checkpoints/{name_of(checkpoint, machine.life.worker)}"] = file
        machine.wait_until(lambda life: life.keeper or not life.needs_keeper)
        began = clock.now()
        while machine.life.needs_keeper and (address := machine.life.keeper):
            try:
                return self.host.send_to_keeper(address, folders, files)
            except OSError as error:
                if is_late := clock.now() - began > KEEPER_START_SECONDS:
                    message = f"The pod at {address}, which is to keep the job's results, does not take them: {error}."
                    self.reporter.warn(OUTPUT_NOT_STORED, f"{message} Its log may say why.")
                clock.sleep(MAX_DELAY_SECONDS if is_late else 0.2)
