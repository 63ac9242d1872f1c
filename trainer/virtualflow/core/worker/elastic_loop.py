"""The elastic loop: runs one `vf` call to its end, by doing the work of whichever stage the worker is in."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from virtualflow.core.audit.auditor import Disagreement
from virtualflow.core.audit.step_recorder import StepRecorder
from virtualflow.core.audit.tie_break import Recomputer
from virtualflow.core.call import Call
from virtualflow.core.checkpoint.resumption import make_checkpoint
from virtualflow.core.checkpoint.writer import HUNG_SECONDS, CheckpointWriter
from virtualflow.core.group.connected_group import ConnectedGroup
from virtualflow.core.group.peers import Peers
from virtualflow.core.group.solo_group import SoloGroup
from virtualflow.core.host.clock import Clock
from virtualflow.core.host.reporter import Reporter
from virtualflow.core.host.state_machine import StateMachine
from virtualflow.core.protocol import events
from virtualflow.core.protocol.events import WorkerEvent
from virtualflow.core.protocol.journal import CallRecord, Journal
from virtualflow.core.protocol.lifecycle import Stage
from virtualflow.core.protocol.peer_messages import Section
from virtualflow.core.task import Group, Interrupted
from virtualflow.core.worker.chief_sections import ChiefSections
from virtualflow.core.worker.formation import Formation, FormedGroup
from virtualflow.core.worker.history import HistoryFile
from virtualflow.core.worker.probe import Probe
from virtualflow.core.worker.standby import Standby
from virtualflow_api.messages import IDLE_DEVICES, Formed, Remap, StepTiming

log = logging.getLogger(__name__)

T = TypeVar("T")

SAVE_AGAIN_SECONDS = 5


@dataclass
class ElasticLoop:
    clock: Clock
    machine: StateMachine
    formation: Formation
    standby: Standby
    peers: Peers
    journal: Journal
    reporter: Reporter
    writer: CheckpointWriter | None
    history: HistoryFile
    probe: Probe | None
    recomputer: Recomputer
    recorder: StepRecorder
    sections: ChiefSections

    def __post_init__(self) -> None:
        self._runner = self.formation.framework.runner
        self._group: FormedGroup | None = None
        self._last_progress: float | None = None
        """From when a pause is counted. None until this worker has been in a group."""
        self.stopped: tuple[Call, CallRecord] | None = None
        """A call that a callback's error has ended. It counts as finished only once the script has caught that."""
        self._work: dict[Stage, Callable[[Call], WorkerEvent]] = {
            Stage.WAITING: self._wait,
            Stage.FORMING: self._form,
            Stage.TRAINING: self._train,
            Stage.HANDING_OVER: self._donate,
            Stage.SAVING: self._save,
            Stage.STANDBY: self._stand_by,
            Stage.DISPUTING: self._dispute,
        }

    def run(self, call: Call) -> None:
        """Returns when the call's record is in the journal, or the worker is exiting."""
        if self._last_progress is not None:
            self._last_progress = self.clock.now()
        if not self.probe:
            self._failing_with(self.formation.catch_up_client.catch_up, call)
        self.machine.handle(events.CallPrepared(bool(self._group and self._group.superseded)))
        try:
            self._work_through(call)
        finally:
            self.formation.catch_up_client.stop()
            self.formation.catch_up_log.drop()
            self.reporter.start_timer(None)

    def accept_stop(self) -> None:
        """Makes the `stopped` call a finished one."""
        assert self.stopped
        (call, record), self.stopped = self.stopped, None
        self.sections.close(whole_call=True)
        self._keep(call, record)
        self.machine.handle(events.ErrorCaught())

    def _work_through(self, call: Call) -> None:
        while work := self._work.get(self.machine.life.stage):
            if not self.machine.life.in_group:
                self._group = None
                self.sections.leave()
            try:
                event = self._failing_with(work, call)
            except Disagreement as found:
                self.recomputer.report(call, found)
                event = events.ResultsDiffered()
            except Interrupted as cause:
                event = events.CallEnded() if self.journal.has_finished(call.index) else events.GroupBroke(str(cause))
            self.machine.handle(event)

    @property
    def is_chief(self) -> bool:
        return (group := self._group) is not None and group.rank == group.chief_rank

    def acts_as_chief(self) -> bool:
        """Answers the script within a call, which may take until the chief has run the same code."""
        if self._group:
            return self.sections.is_chief()
        self.formation.catch_up_client.note_chief_code()
        return False

    def pace(self) -> StepTiming | None:
        """May be called from any thread."""
        threads = self._runner.count
        if (life := self.machine.life).in_group and (group := self._group):
            return group.stopwatch.pace(life.membership.number, len(group.nodes), threads)
        return (trial := self.standby.pace) and trial.model_copy(update={"threads": threads})

    def _failing_with(self, work: Callable[[Call], T], call: Call) -> T:
        try:
            return work(call)
        except Interrupted:
            raise
        except BaseException as error:
            self.machine.handle(events.CallFailed(error))
            raise

    def _wait(self, call: Call) -> WorkerEvent:
        self.reporter.start_timer("waiting_seconds")
        self.formation.catch_up_client.keep_up(call)
        self.machine.wait_until(lambda life: life.has_news)
        self.reporter.start_timer(None)
        return events.Idle()

    def _form(self, call: Call) -> WorkerEvent:
        self.reporter.start_timer(None)
        is_new = self._group is None
        self._group, state = self.formation.join(call, self.machine.life.membership, self._group)
        call.observe()
        if not is_new:
            return events.GroupFormed()
        if call.iteration and self.is_chief and self.writer:
            self.writer.submit(make_checkpoint(self.journal, call, state))
        return events.GroupFormed(self._describe_new_group(call, self._group))

    def _train(self, call: Call) -> WorkerEvent:
        group = self._group
        assert group
        self.sections.enter(group)
        call.begin(group)
        try:
            return self._advance(call, group)
        except Exception as error:
            if call.task.stop_for(error):
                self.reporter.iterations += 1
                self.recorder.after_iteration(call, self.is_chief)
                self.stopped = call, self._finish(call, group)
            raise

    def _advance(self, call: Call, group: FormedGroup) -> WorkerEvent:
        if not call.task.done:
            self.recorder.before_iteration(call)
            self._iteration(call, group)
            if self.probe:
                self.probe.after_iteration(call, group.size, self.machine)
        if call.task.done or group.superseded:
            self.formation.auditor.close(call, group)
        if not call.task.done:
            return events.IterationEnded(group.superseded)
        self.sections.open(Section(call.index, call.iteration, 0))
        record = self._finish(call, group)
        self.sections.close(whole_call=True)
        self._keep(call, record)
        return events.CallEnded()

    def _donate(self, call: Call) -> WorkerEvent:
        self.reporter.start_timer(None)
        self.formation.donate(call, self.machine.life.membership)
        return events.Idle()

    def _save(self, call: Call) -> WorkerEvent:
        self.reporter.start_timer(None)
        has_progress = self.machine.life.holds_state and (call.iteration or call.index)
        if not (self.writer and has_progress) or self.writer.write_now(make_checkpoint(self.journal, call)):
            return events.SaveEnded(succeeded=True)
        self.machine.wait_until(lambda life: life.has_news, SAVE_AGAIN_SECONDS)
        return events.SaveEnded(succeeded=False)

    def _stand_by(self, call: Call) -> WorkerEvent:
        self.reporter.start_timer(None)
        self._last_progress = None
        self.standby.follow(call)
        return events.CallEnded() if self.journal.has_finished(call.index) else events.Idle()

    def _dispute(self, call: Call) -> WorkerEvent:
        self.formation.catch_up_log.drop()
        self.recomputer.attend(call)

    def _iteration(self, call: Call, group: FormedGroup) -> None:
        self.reporter.start_timer("busy_seconds")
        steps = call.progress.step
        group.stopwatch.start_iteration()
        catch_up_log = self.formation.catch_up_log

        def advance(audited: Group) -> None:
            with catch_up_log.recording(call, audited, not self.formation.mixed) as recorded:
                call.task.advance(self.sections.around(call.index, call.iteration, recorded))
            self.sections.close()

        self.formation.auditor.iteration(call, group, advance)
        iterations = 1
        if isinstance(group, SoloGroup) and not (self.probe or catch_up_log.was_followed):
            with group.stopwatch.timing("compute"):
                iterations += call.task.multi_step()
        call.iteration += iterations
        self.reporter.iterations += iterations
        self.reporter.note_progress()
        self.peers.release_state()
        if self.formation.mixed and isinstance(group, ConnectedGroup):
            self.formation.align(call, self.machine.life.membership, group)
        call.observe()
        progress = call.progress
        times = group.stopwatch.keep_iteration(iterations) if progress.step > steps else None
        if isinstance(group, ConnectedGroup):
            if times:
                group.balancer.note(times, call.fingerprint)
                self.formation.timing = group.balancer.latest or self.formation.timing
            self._balance(group, progress.step)
        self._last_progress = self.clock.now()
        self.recorder.after_iteration(call, self.is_chief)
        if self.is_chief:
            self.history.note(progress)
            is_needed = call.trained_model is not None and call.task.needs_checkpoint
            if self.writer and (is_needed or self.writer.due):
                self.writer.submit(make_checkpoint(self.journal, call))
                if is_needed:
                    self.writer.flush(HUNG_SECONDS)

    def _finish(self, call: Call, group: FormedGroup) -> CallRecord:
        self.reporter.start_timer(None)
        record = call.finish(group, self.machine.life.membership.chief)
        if self.probe:
            self.probe.observe(call, call.iteration + 1, self.machine.life.worker)
        self.recorder.after_call(call, self.is_chief)
        return record

    def _keep(self, call: Call, record: CallRecord) -> None:
        call.finished_here = True
        self.journal.append(record)
        if self.is_chief and self.writer and (record.parts or self.writer.due):
            self.writer.submit(make_checkpoint(self.journal))

    def _balance(self, group: ConnectedGroup, step: int) -> None:
        number = self.machine.life.membership.number
        if not group.balancer.is_due:
            return
        if group.rebalance():
            self._tell_share(group, step)
            if self.is_chief:
                self.reporter.update(remap=Remap(number=number, step=step, counts=list(group.balancer.mapping.counts)))
        self.reporter.update(too_slow=number if group.rank in group.balancer.too_slow else 0)

    def _describe_new_group(self, call: Call, group: FormedGroup) -> Formed:
        now, step = self.clock.now(), call.progress.step
        pause = None if self._last_progress is None else now - self._last_progress
        self._last_progress, self.reporter.iterations = now, 0
        self._tell_share(group, step)
        return Formed(
            number=self.machine.life.membership.number,
            step=step,
            virtual_nodes=len(group.nodes),
            pause_seconds=pause,
            engine=group.engine,
        )

    def _tell_share(self, group: FormedGroup, step: int) -> None:
        if idleness := self._runner.idleness(group.nodes):
            self.reporter.warn(IDLE_DEVICES, idleness)
        else:
            self.reporter.withdraw(IDLE_DEVICES)
        log.info(
            f"from step {step}, worker {self.machine.life.worker} runs virtual nodes "
            f"{group.nodes[0]}-{group.nodes[-1]} in a group of {group.size}"
            f"{f' over {group.engine}' if group.engine else ''}{', as chief' if self.is_chief else ''}"
        )
