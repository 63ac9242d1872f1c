"""What a worker's agent does with the operator's requests, and what happens when they stop coming."""

import logging
from dataclasses import dataclass

from virtualflow.core.audit.step_recorder import StepRecorder
from virtualflow.core.checkpoint.writer import CheckpointWriter
from virtualflow.core.errors import printable
from virtualflow.core.host.host import Host
from virtualflow.core.host.reporter import Reporter
from virtualflow.core.host.state_machine import StateMachine
from virtualflow.core.protocol import events
from virtualflow.core.protocol.lifecycle import Stage
from virtualflow.core.worker.elastic_loop import ElasticLoop
from virtualflow.core.worker.script_calls import ScriptCalls
from virtualflow_api.messages import (
    MAX_TEXT,
    DesiredState,
    Report,
)

log = logging.getLogger(__name__)

_ACTIVITIES = {
    Stage.SCRIPT: "is running the script, outside a vf call",
    Stage.WAITING: "is waiting for a group",
    Stage.FORMING: "is waiting for the rest of its group",
    Stage.TRAINING: "is in a step",
    Stage.SAVING: "is writing a checkpoint",
    Stage.DISPUTING: "is in an audit's tie-break",
    Stage.ENDING: "is storing its files",
}


@dataclass
class OperatorLink:
    """Takes the desired state from the operator, and gives it reports. The agent's threads call it."""

    host: Host
    machine: StateMachine
    reporter: Reporter
    calls: ScriptCalls
    loop: ElasticLoop
    recorder: StepRecorder
    writer: CheckpointWriter | None

    def __post_init__(self) -> None:
        self._requests = 0
        """How many requests the operator has made so far."""

    def accept(self, desired: DesiredState) -> None:
        self._requests += 1
        if desired.membership.number > self.machine.life.newest.number:
            self.reporter.restart_wait()
            if not self.machine.life.holds_state:
                self.reporter.note_progress()  # It has been waiting for its turn.
        self.machine.handle(events.DesiredStateArrived(desired))

    def report(self, after: int, seconds: float) -> Report:
        self._requests += 1
        if self.writer:
            self.writer.warn_if_hung()
        report = self.reporter.report(after, seconds)
        report.seen, report.step_timing, report.progress = (
            self.machine.life.newest.number,
            self.loop.step_timing(),
            self.calls.progress,
        )
        report.spikes = self.recorder.spikes
        report.activity = self._activity() if report.idle_seconds else ""
        return report

    def watch(self, seconds: float) -> None:
        """Returns when the operator has been silent for so long, and the worker has been told to stop."""
        # Counted in rounds, so that time in which this process stood still, as on a sleeping laptop, does not count.
        quiet, requests = 0, self._requests
        while quiet < seconds:
            self.host.clock.sleep(1)
            quiet, requests = quiet + 1 if self._requests == requests else 0, self._requests
        log.info(f"stopping, after {seconds:.0f} s without a word from the operator")
        self.machine.handle(events.OperatorLost())

    def _activity(self) -> str:
        stage, line = self.machine.life.stage, self.host.process.script_line()
        preparing = stage == Stage.SCRIPT and self.calls.current
        doing = "is preparing a vf call" if preparing else _ACTIVITIES.get(stage, f"is {stage.name.lower()}")
        return printable(f"{doing}, at {line}" if line else doing)[:MAX_TEXT]
