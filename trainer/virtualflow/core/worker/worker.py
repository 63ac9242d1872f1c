"""A script running as one of a job's workers, from `vf.init()` to its exit."""

import logging
import os
from functools import partial
from pathlib import Path
from typing import NoReturn

from virtualflow.core.audit.auditor import Auditor
from virtualflow.core.audit.step_recorder import StepRecorder
from virtualflow.core.audit.tie_break import Recomputer
from virtualflow.core.backend import Framework
from virtualflow.core.call import Call
from virtualflow.core.checkpoint.resumption import Resumption
from virtualflow.core.checkpoint.store import Store
from virtualflow.core.checkpoint.trained_models import TrainedModels
from virtualflow.core.checkpoint.writer import CheckpointWriter
from virtualflow.core.codec import Tree
from virtualflow.core.errors import FatalError, printable
from virtualflow.core.group.catch_up_client import CatchUpClient
from virtualflow.core.group.catch_up_log import CatchUpLog
from virtualflow.core.group.output_sharing import OutputSharing
from virtualflow.core.group.peers import Peers, Survey
from virtualflow.core.host.host import Host
from virtualflow.core.host.process import outcome_of
from virtualflow.core.host.reporter import Reporter
from virtualflow.core.host.state_machine import StateMachine
from virtualflow.core.output.job_output import JobOutput
from virtualflow.core.output.output_copy import OutputCopy
from virtualflow.core.protocol import events
from virtualflow.core.protocol.catching_up import Chase, group_should_wait
from virtualflow.core.protocol.chief import ChiefDuty
from virtualflow.core.protocol.journal import Journal
from virtualflow.core.protocol.lifecycle import Lifecycle, Stage
from virtualflow.core.storage.retry import StorageRetry
from virtualflow.core.task import Task
from virtualflow.core.worker.chief_sections import ChiefSections
from virtualflow.core.worker.elastic_loop import ElasticLoop
from virtualflow.core.worker.formation import Formation
from virtualflow.core.worker.history import HistoryFile
from virtualflow.core.worker.last_writes import LastWrites
from virtualflow.core.worker.probe import Probe
from virtualflow.core.worker.standby import Standby
from virtualflow_api.bounds import MAX_NAME
from virtualflow_api.messages import (
    CATCHING_UP,
    CONFIG_VARIABLE,
    KEY_VARIABLE,
    MAX_TEXT,
    PROTOCOL,
    DesiredState,
    Outcome,
    Progress,
    Report,
    State,
    Verdict,
    WorkerConfig,
)

log = logging.getLogger(__name__)

HANDOVER_PATIENCE_SECONDS = 5
FLUSH_SECONDS = 120
LOOK_AHEAD_SECONDS = 2
LONG_CHASE_SECONDS = 60
_ACTIVITIES = {
    Stage.SCRIPT: "is running the script, outside a vf call",
    Stage.WAITING: "is waiting for a group",
    Stage.FORMING: "is waiting for the rest of its group",
    Stage.TRAINING: "is in a step",
    Stage.SAVING: "is writing a checkpoint",
    Stage.DISPUTING: "is in an audit's hearing",
    Stage.ENDING: "is storing its files",
}


class ElasticWorker:
    def __init__(self, config: WorkerConfig, host: Host, probe: Probe | None = None) -> None:
        """From here on errors reach the job's status. Call `start` once the framework is configured."""
        self.config = config
        self.host = host
        self.probe = probe
        self.reporter = Reporter(config.id, host.clock)
        self.machine = StateMachine(Lifecycle(config.id, config.storage is not None), host.clock, self._carry_out)
        self._retrying = StorageRetry(config.storage.folder if config.storage else "", host.clock, self.reporter)
        self._writer: CheckpointWriter | None = None
        self._journal = Journal()
        self._chief = ChiefDuty(self._journal)
        self._calls = 0
        self._trained_models = TrainedModels(self._journal)
        self._chase: tuple[Chase, float] | None = None
        """How far behind the group this worker was at first, and when it last looked."""
        self._asked_while_stopped = False
        """Whether the script has asked for the chief since a callback's error, which it may yet catch."""
        self._requests = 0
        """From the operator, so far."""

    @classmethod
    def from_environment(cls) -> "ElasticWorker | None":
        """None outside a job."""
        # Taken out of the environment, so that the script's own child processes do not pose as this worker.
        text, key = (os.environ.pop(name, "") for name in (CONFIG_VARIABLE, KEY_VARIABLE))
        if not text:
            return None
        config = WorkerConfig.model_validate_json(text)
        host = Host(config, key)
        if config.protocol != PROTOCOL:
            raise FatalError(
                f"The worker speaks protocol {PROTOCOL}, and the operator {config.protocol}. "
                "Upgrade the older of the two.",
                "ProtocolMismatch",
            )
        return cls(config, host, Probe.from_environment())

    def start(self, framework: Framework) -> None:
        config, clock, machine, journal = self.config, self.host.clock, self.machine, self._journal
        reporter = self.reporter
        reporter.update(devices=framework.devices[:MAX_NAME])
        self._framework = framework
        auditor = Auditor(config, framework, journal, reporter)
        store = self._retrying(partial(Store, config.storage, config.id, auditor.pins)) if config.storage else None
        self._recorder = recorder = StepRecorder(config, store, framework.numerics, clock)
        copy = OutputCopy(
            partial(self._make_output_folder, store),
            lambda: machine.life.newest.number,
            is_shared=bool(store and store.folder.local),
        )
        self.output = output = JobOutput(store, copy, journal, reporter, is_audited=bool(config.audit_steps))
        sharing = OutputSharing(copy, may_be_shared=store is None)
        self._writer = writer = CheckpointWriter(store, clock, reporter, journal, output) if store else None
        self._last_writes = LastWrites(self.host, machine, journal, reporter, output, writer)
        self._resumption = resumption = Resumption(store, journal, reporter, self._retrying, output)
        self._catch_up_log = catch_up_log = CatchUpLog(config.id, framework, clock)
        self._peers = peers = Peers(
            self.host, machine, journal, reporter, catch_up_log, sharing, lambda: self._loop.pace(), framework.allocate
        )
        self._standby = standby = Standby(clock, machine, peers, journal)
        catch_up_client = CatchUpClient(framework, clock, machine, peers, reporter)
        nodes = config.virtual_nodes
        formation = Formation(
            nodes,
            framework,
            clock,
            machine,
            peers,
            journal,
            resumption,
            reporter,
            catch_up_log,
            catch_up_client,
            auditor,
        )
        recomputer = Recomputer(nodes, framework.runner, auditor, clock, machine, peers, reporter, writer)
        history = HistoryFile(config.history, config.id)
        sections = ChiefSections(clock, machine, peers, output, reporter)
        self._loop = ElasticLoop(
            clock,
            machine,
            formation,
            standby,
            peers,
            journal,
            reporter,
            writer,
            history,
            self.probe,
            recomputer,
            recorder,
            sections,
        )
        self.host.process.listen(lambda: machine.handle(events.Terminated()), self._on_script_end)
        self.host.open_agent(self)
        if seconds := config.abandoned_seconds:
            clock.start_thread("operator-watch", lambda: self._watch_operator(seconds))

    # What the script calls.

    def run(self, task: Task) -> Tree:
        """Returns the task's result: from taking part in the call, or from the journal if the job is past it."""
        self._go_on()
        if failure := self.machine.life.failure:
            raise FatalError("An earlier vf call raised an error, so this worker cannot go on.") from failure
        index, journal = self._calls, self._journal
        if journal.has_finished(index):
            self._chase_group()
        survey = None if journal.has_finished(index) else self._catch_up()
        if self._chief.ends_as_chief(index, self.machine.life):
            self.output.end_script_section(index)
        self.output.copy.set_author(False)
        self.output.copy.touch()
        call = Call(index, task, self._trained_models.of(task.trained_model, index), self.host.script, journal.progress)
        saved = None if survey or self.machine.life.holds_state else self._resumption.resume(call)
        data_position, saved = saved and saved.data_position, None
        if not journal.has_finished(index):
            self._take_part(call, survey, data_position)
        result = self._resumption.pass_call(call)
        self._calls += 1
        self.reporter.note_progress()
        return result

    def is_done_with(self, model: object) -> bool:
        """Whether the job is past the next call, and past the script's last use of this model."""
        self._go_on()
        index = self._calls
        finished = self._journal.has_finished(index) or self._resumption.has_finished(index)
        return finished and self._trained_models.first_call(model, index) in self._journal.released

    def checks_data(self, reads_weights: bool) -> bool:
        """As `Resumption.checks_data`, for the next call. One that live workers have finished is this run's own."""
        self._go_on()
        return not self._journal.has_finished(self._calls) and self._resumption.checks_data(self._calls, reads_weights)

    def is_chief(self) -> bool:
        if self._peers.call:
            return self._loop.acts_as_chief()
        if self._loop.stopped:  # This may be a `finally` block, with the error on its way up.
            self._asked_while_stopped = True
            return self._loop.is_chief
        if not self._chief.has_decided(self._calls):
            self._catch_up()
            self.output.copy.set_author(self._chief.is_chief(self._calls, self.machine.life))
        return self._chief.is_chief(self._calls, self.machine.life)

    def open_output(self) -> Path:
        return self._retrying(self.output.open)

    # What the agent calls.

    def accept(self, desired: DesiredState) -> None:
        self._requests += 1
        if desired.membership.number > self.machine.life.newest.number:
            self.reporter.restart_wait()
            if not self.machine.life.holds_state:
                self.reporter.note_progress()  # It has been waiting for its turn.
        self.machine.handle(events.Ordered(desired))

    def report(self, after: int, seconds: float) -> Report:
        self._requests += 1
        if self._writer:
            self._writer.warn_if_hung()
        report = self.reporter.report(after, seconds)
        report.seen, report.step_timing, report.progress = (
            self.machine.life.newest.number,
            self._loop.pace(),
            self.progress,
        )
        report.spikes = self._recorder.spikes
        report.activity = self._activity() if report.idle_seconds else ""
        return report

    @property
    def progress(self) -> Progress:
        return call.progress if (call := self._peers.call) else self._journal.progress

    def _make_output_folder(self, store: Store | None) -> Path:
        if not (store and store.folder.local):
            return self.host.make_output_folder(has_storage=store is not None)
        (path := store.folder.local / "output").mkdir(parents=True, exist_ok=True)
        return path

    def _go_on(self) -> None:
        """The script makes a further call or ends, so it has caught the error with which a callback ended the last."""
        if self._loop.stopped:
            self._loop.accept_stop()
            self._calls += 1
            if self._asked_while_stopped:
                self._chief.is_chief(self._calls, self.machine.life)  # Notes that the stretch has code for a chief.
            self._asked_while_stopped = False

    def _take_part(self, call: Call, survey: Survey | None, data_position: Tree) -> None:
        self._peers.call, self._chase = call, None
        self.reporter.withdraw(CATCHING_UP)
        try:
            if survey and survey.call and survey.call.index == call.index:
                call.must_match(survey.call.fingerprint)
            call.task.prepare(lambda: self._peers.data_position(call.index) or data_position)
            self._loop.run(call)
            if self.machine.life.stage == Stage.EXITING:
                self._leave()
        except Exception:
            self._recorder.flush()  # The steps before an error are those that one would want to replay.
            raise
        finally:
            self._peers.call = None
            self._peers.withdraw_posts()

    def _catch_up(self) -> Survey | None:
        """Learns what the job has done, from its workers or else its checkpoint."""
        if self.machine.life.holds_state:
            return None
        if (survey := self._peers.survey()) is None:
            self._retrying(self._resumption.refresh)
        return survey

    def _chase_group(self) -> None:
        """While passing finished calls: sees whether this worker gains on the group, and else has the group wait."""
        life, now = self.machine.life, self.host.clock.now()
        if life.reported != State.STARTING or (self._chase and now - self._chase[1] < LOOK_AHEAD_SECONDS):
            return
        if self._peers.survey() is None:
            return
        chase = Chase(now, self._calls, len(self._journal.records))
        first = self._chase[0] if self._chase else chase
        self._chase = first, now
        waits = group_should_wait(first, chase)
        if waits or now - first.seconds > LONG_CHASE_SECONDS:
            ending = "so the group pauses for it" if waits else "while the group trains on"
            message = f"Worker {life.worker} has to run the script's code between finished vf calls, {ending}."
            self.reporter.warn(CATCHING_UP, message)
        if waits:
            self.machine.handle(events.FellBehind())

    def _activity(self) -> str:
        stage, line = self.machine.life.stage, self.host.process.script_line()
        preparing = stage == Stage.SCRIPT and self._peers.call
        doing = "is preparing a vf call" if preparing else _ACTIVITIES.get(stage, f"is {stage.name.lower()}")
        return printable(f"{doing}, at {line}" if line else doing)[:MAX_TEXT]

    def _carry_out(self, effect: events.Effect) -> None:
        match effect:
            case events.ReportState(state, formed):
                self.reporter.update(state=state, **({"formed": formed} if formed else {}))
            case events.ReportBroken(number, cause):
                log.info(f"the group broke up, and waits for the operator: {cause}")
                self.reporter.update(broken=number)
            case events.ReportSaved(number):
                self.reporter.update(saved=number)
            case events.AskForHandover():
                log.info("handing over, after SIGTERM")
                self.reporter.update(leaving=True)
                self.host.clock.start_thread("handover", self._time_handover)
            case events.AbortExchanges(number):
                self._framework.connector.abort(number)
            case events.DropState():
                self._peers.withdraw_posts()
                self._catch_up_log.drop()
                self._standby.step_out()
            case events.EndProcess():
                self.host.clock.start_thread("exit", self._leave)

    def _time_handover(self) -> None:
        self.host.clock.sleep(HANDOVER_PATIENCE_SECONDS)
        self.machine.handle(events.HandoverOverdue())

    def _watch_operator(self, seconds: float) -> None:
        # Counted in rounds, so that time in which this process stood still, as on a sleeping laptop, does not count.
        quiet, requests = 0, self._requests
        while quiet < seconds:
            self.host.clock.sleep(1)
            quiet, requests = quiet + 1 if self._requests == requests else 0, self._requests
        log.info(f"stopping, after {seconds:.0f} s without a word from the operator")
        self.machine.handle(events.OperatorLost())

    def _leave(self) -> NoReturn:
        if self._writer:
            self._writer.flush(FLUSH_SECONDS)
        self._recorder.flush()
        self.host.process.exit(Outcome(verdict=Verdict.LEFT))

    def _on_script_end(self, exit_code: object) -> None:
        process, journal = self.host.process, self._journal
        self._recorder.flush()
        if exit_code in (None, 0):
            self._go_on()
        if failure := self.machine.life.failure:
            process.record(outcome_of(failure))
            return
        if exit_code not in (None, 0):
            if self.is_chief():
                self.output.upload()
            message = printable(f"The script ended with SystemExit({exit_code!r}).")[:MAX_TEXT]
            process.record(Outcome(verdict=Verdict.CRASHED, message=message))
            return
        self.machine.handle(events.ScriptEnded())
        self.output.copy.touch()
        self.is_chief()  # Decides that, which may bring the journal up to date.
        completes = self._chief.completes_job(self._calls, self.machine.life)
        if completes or self.is_chief() or self.output.is_behind:
            self._last_writes.store_output()
        if not (completes or self._chief.completes_job(self._calls, self.machine.life)):
            self._hold_final_state()
        self._last_writes.store_checkpoint()
        process.record(Outcome(verdict=Verdict.COMPLETED, progress=journal.progress, spikes=self._recorder.spikes))

    def _hold_final_state(self) -> NoReturn:
        """Should the chief die before its script ends, its stand-in gets the final state from here."""
        if self.is_chief():
            self._journal.note(performed=[self._calls])
        if self._writer:
            self._writer.flush()
        self.machine.handle(events.LeftToOthers())
        self.machine.wait_until(lambda life: life.stage == Stage.EXITING)
        self._leave()
