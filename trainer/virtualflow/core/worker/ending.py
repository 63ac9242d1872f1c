"""How a worker's process ends: because it has to leave, or because its script has ended."""

from dataclasses import dataclass
from typing import NoReturn

from virtualflow.core.audit.step_recorder import StepRecorder
from virtualflow.core.checkpoint.writer import CheckpointWriter
from virtualflow.core.errors import printable
from virtualflow.core.host.host import Host
from virtualflow.core.host.process import outcome_of
from virtualflow.core.host.state_machine import StateMachine
from virtualflow.core.output.job_output import JobOutput
from virtualflow.core.protocol import events
from virtualflow.core.protocol.journal import Journal
from virtualflow.core.protocol.lifecycle import Stage
from virtualflow.core.worker.last_writes import LastWrites
from virtualflow.core.worker.script_calls import ScriptCalls
from virtualflow_api.messages import (
    MAX_TEXT,
    Outcome,
    Verdict,
)

FLUSH_SECONDS = 120


def leave(host: Host, writer: CheckpointWriter | None, recorder: StepRecorder) -> NoReturn:
    """Ends the process, once the checkpoints and step records that are under way have been written."""
    if writer:
        writer.flush(FLUSH_SECONDS)
    recorder.flush()
    host.process.exit(Outcome(verdict=Verdict.LEFT))


@dataclass
class Ending:
    """Decides whether the end of this worker's script completes the job, and sees that the results are stored."""

    host: Host
    machine: StateMachine
    journal: Journal
    calls: ScriptCalls
    output: JobOutput
    recorder: StepRecorder
    writer: CheckpointWriter | None
    last_writes: LastWrites

    def on_script_end(self, exit_code: object) -> None:
        process, journal = self.host.process, self.journal
        self.recorder.flush()
        if exit_code in (None, 0):
            self.calls.go_on()
        if failure := self.machine.life.failure:
            process.record(outcome_of(failure))
            return
        if exit_code not in (None, 0):
            if self.calls.is_chief():
                self.output.upload()
            message = printable(f"The script ended with SystemExit({exit_code!r}).")[:MAX_TEXT]
            process.record(Outcome(verdict=Verdict.CRASHED, message=message))
            return
        self.machine.handle(events.ScriptEnded())
        self.output.copy.touch()
        self.calls.is_chief()  # Deciding that may bring the journal up to date.
        completes = self.calls.completes_job()
        if completes or self.calls.is_chief() or self.output.is_behind:
            self.last_writes.store_output()
        if not (completes or self.calls.completes_job()):
            self._hold_final_state()
        self.last_writes.store_checkpoint()
        process.record(Outcome(verdict=Verdict.COMPLETED, progress=journal.progress, spikes=self.recorder.spikes))

    def _hold_final_state(self) -> NoReturn:
        """Should the chief die before its script ends, the acting chief gets the final state from here."""
        if self.calls.is_chief():
            self.journal.note(performed=[self.calls.count])
        if self.writer:
            self.writer.flush()
        self.machine.handle(events.LeftToOthers())
        self.machine.wait_until(lambda life: life.stage == Stage.EXITING)
        leave(self.host, self.writer, self.recorder)
