"""The elastic loop, which runs one `vf` call to its end, by doing the work of whichever stage the worker is in."""

import contextlib
import logging
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from virtualflow.core.audit.auditor import Disagreement
from virtualflow.core.audit.step_recorder import StepRecorder
from virtualflow.core.audit.tie_break import Recomputer
from virtualflow.core.call import Call
from virtualflow.core.checkpoint.resumption import make_checkpoint
from virtualflow.core.checkpoint.writer import HUNG_SECONDS, CheckpointWriter
from virtualflow.core.codec import Tree
from virtualflow.core.group.connected_group import ConnectedGroup
from virtualflow.core.group.posts import Posts
from virtualflow.core.group.results import Result
from virtualflow.core.group.solo_group import SoloGroup
from virtualflow.core.group.unbroken_group import UnbrokenGroup
from virtualflow.core.host.clock import Clock
from virtualflow.core.host.reporter import Reporter
from virtualflow.core.host.state_machine import StateMachine
from virtualflow.core.open_call import Iterations
from virtualflow.core.protocol import events
from virtualflow.core.protocol.events import WorkerEvent
from virtualflow.core.protocol.journal import CallRecord, Journal
from virtualflow.core.protocol.lifecycle import Stage
from virtualflow.core.protocol.peer_messages import Section
from virtualflow.core.task import Group, Interrupted
from virtualflow.core.worker.chief_sections import ChiefSections
from virtualflow.core.worker.formation import Formation, FormedGroup
from virtualflow.core.worker.history import HistoryFile
from virtualflow.core.worker.missed_result import MissedResult
from virtualflow.core.worker.probe import Probe
from virtualflow.core.worker.redo import Redo
from virtualflow.core.worker.standby import Standby
from virtualflow_api.messages import IDLE_DEVICES, Formed, Remap, StepTiming

log = logging.getLogger(__name__)

T = TypeVar("T")

SAVE_AGAIN_SECONDS = 5
LARGE_STATE_BYTES = 128 << 20
_OUTSIDE_THE_LOOP = Stage.SCRIPT, Stage.ENDING, Stage.FINISHED, Stage.FAILED, Stage.EXITING


@dataclass
class ElasticLoop:
    """Does the work of each stage within a call, and yields a group to its caller for each iteration."""

    clock: Clock
    machine: StateMachine
    formation: Formation
    standby: Standby
    posts: Posts
    journal: Journal
    reporter: Reporter
    writer: CheckpointWriter | None
    history: HistoryFile
    probe: Probe | None
    recomputer: Recomputer
    recorder: StepRecorder
    sections: ChiefSections
    redo: Redo
    missed_result: MissedResult

    def __post_init__(self) -> None:
        self._executor = self.formation.executor
        self._group: FormedGroup | None = None
        self._last_members: set[int] = set()
        self._last_progress: float | None = None
        """The time from which a pause is counted. It is None until this worker has been in a group."""
        self.stopped: tuple[Call, CallRecord] | None = None
        """A call that the script's own error has ended. It counts as finished only once the script has caught that."""

    def run(self, call: Call) -> Iterations[None]:
        """Returns when the call's record is in the journal, or the worker is exiting."""
        if self._last_progress is not None:
            self._last_progress = self.clock.now()
        if not self.probe:
            yield from self._failing_with(self.formation.catch_up_client.catch_up(call))
        self.machine.handle(events.CallPrepared(bool(self._group and self._group.superseded)))
        try:
            yield from self._work_through(call)
        finally:
            self.formation.catch_up_client.stop()
            self.formation.catch_up_log.drop()
            self.missed_result.drop()
            self.reporter.start_timer(None)

    def accept_stop(self) -> None:
        """Makes the `stopped` call a finished one."""
        assert self.stopped
        (call, record), self.stopped = self.stopped, None
        self.sections.close(whole_call=True)
        self._keep(call, record)
        self.machine.handle(events.ErrorCaught())

    def _work_through(self, call: Call) -> Iterations[None]:
        while (stage := self.machine.life.stage) not in _OUTSIDE_THE_LOOP:
            if not self.machine.life.in_group:
                self._group = None
                self.sections.leave()
            try:
                event = yield from self._failing_with(self._work(stage, call))
            except Disagreement as found:
                self.recomputer.report(call, found)
                event = events.ResultsDiffered()
            except Interrupted as cause:
                event = events.CallEnded() if self.journal.has_finished(call.index) else events.GroupBroke(str(cause))
            if event:
                self.machine.handle(event)

    def _work(self, stage: Stage, call: Call) -> Iterations[WorkerEvent | None]:
        match stage:
            case Stage.TRAINING:
                return (yield from self._train(call))
            case Stage.WAITING:
                return (yield from self._wait(call))
            case Stage.FORMING:
                return (yield from self._form(call))
            case Stage.HANDING_OVER:
                return self._hand_over(call)
            case Stage.SAVING:
                return self._save(call)
            case Stage.STANDBY:
                return self._stand_by(call)
            case _:
                return (yield from self._dispute(call))

    @property
    def is_chief(self) -> bool:
        return (group := self._group) is not None and group.rank == group.chief_rank

    def acts_as_chief(self) -> bool:
        """Answers the script within a call, which may take until the chief has run the same code."""
        if self._group:
            return self.sections.is_chief()
        self.formation.catch_up_client.note_chief_code()
        return False

    def step_timing(self) -> StepTiming | None:
        """Returns how long this worker's steps take. Any thread may call this."""
        threads = self._executor.count
        if (life := self.machine.life).in_group and (group := self._group):
            return group.stopwatch.step_timing(life.membership.number, len(group.nodes), threads)
        return (timing := self.standby.timing) and timing.model_copy(update={"threads": threads})

    def _failing_with(self, work: Iterations[T]) -> Iterations[T]:
        try:
            return (yield from work)
        except Interrupted:
            raise
        except BaseException as error:
            self.machine.handle(events.CallFailed(error))
            raise

    def _wait(self, call: Call) -> Iterations[WorkerEvent]:
        self.reporter.start_timer("waiting_seconds")
        yield from self.formation.catch_up_client.keep_up(call)
        self.machine.wait_until(lambda life: life.has_new_role)
        self.reporter.start_timer(None)
        return events.Idle()

    def _form(self, call: Call) -> Iterations[WorkerEvent]:
        self.reporter.start_timer(None)
        is_new = self._group is None
        self._group, state = yield from self.formation.join(call, self.machine.life.membership, self._group)
        call.observe()
        if not is_new:
            return events.GroupFormed()
        if call.iteration and self.is_chief and self.writer:
            if self._spares_checkpoint():
                self.recorder.write_soon()
            else:
                self._submit(self.writer, make_checkpoint(self.journal, call, state))
        return events.GroupFormed(self._describe_new_group(call, self._group))

    def _spares_checkpoint(self) -> bool:
        """A group that has only grown has put nothing at risk, and writing a large state would cost it the most."""
        has_only_grown = set() < self._last_members < set(self.machine.life.membership.member_ids)
        return has_only_grown and self.formation.catch_up_log.state_bytes >= LARGE_STATE_BYTES

    def _train(self, call: Call) -> Iterations[WorkerEvent | None]:
        group = self._group
        assert group
        self.sections.enter(group)
        call.begin(group)
        try:
            with _comparing_places(call, group):
                return (yield from self._advance(call, group))
        except Exception as error:
            if call.task.stop_for(error):
                self.reporter.iterations += 1
                self.recorder.after_iteration(call, self.is_chief)
                self.stopped = call, self._finish(call, group)
            raise

    def _advance(self, call: Call, group: FormedGroup) -> Iterations[WorkerEvent | None]:
        auditor, epoch = self.formation.auditor, call.task.epoch
        if not call.task.done:
            self.recorder.before_iteration(call)
            group = yield from self._iteration(call, group)
            if not self.machine.life.in_group:
                return None  # It has finished the iteration alone, and is in its next stage already.
            if self.probe:
                self.probe.after_iteration(call, group.size, self.machine)
        trains_itself = not call.can_rewind and call.trained_model is not None
        if trains_itself and isinstance(group, ConnectedGroup) and (call.task.done or call.task.epoch != epoch):
            auditor.after_epoch(call, group)
        is_over = group.superseded and auditor.lets_members_leave()
        if call.task.done or is_over:
            auditor.close(call, group)
        if not call.task.done:
            return events.IterationEnded(is_over, can_redo=not call.can_rewind)
        self.sections.open(Section(call.index, call.iteration, 0))
        record = self._finish(call, group)
        self.sections.close(whole_call=True)
        self._keep(call, record)
        return events.CallEnded()

    def _hand_over(self, call: Call) -> WorkerEvent:
        self.reporter.start_timer(None)
        self.formation.hand_over(call, self.machine.life.membership)
        return events.Idle()

    def _save(self, call: Call) -> WorkerEvent:
        self.reporter.start_timer(None)
        has_progress = self.machine.life.holds_state and (call.iteration or call.index)
        if not (self.writer and has_progress) or self.writer.write_now(make_checkpoint(self.journal, call)):
            return events.SaveEnded(succeeded=True)
        self.machine.wait_until(lambda life: life.has_new_role, SAVE_AGAIN_SECONDS)
        return events.SaveEnded(succeeded=False)

    def _stand_by(self, call: Call) -> WorkerEvent:
        self.reporter.start_timer(None)
        self._last_progress = None
        self.standby.follow(call)
        return events.CallEnded() if self.journal.has_finished(call.index) else events.Idle()

    def _dispute(self, call: Call) -> Iterations[WorkerEvent]:
        self.formation.catch_up_log.drop()
        return (yield from self.recomputer.attend(call))

    def _iteration(self, call: Call, group: FormedGroup) -> Iterations[FormedGroup]:
        """Has the caller run one iteration. Returns the last group that this worker was a member of in it."""
        self.reporter.start_timer("busy_seconds")
        steps, first_group = call.progress.step, group
        group.stopwatch.start_iteration()
        yield from self.formation.auditor.iteration(call, group, partial(self._hand_to_caller, call))
        assert self._group
        group, iterations = self._group, 1
        if isinstance(group, SoloGroup) and not (self.probe or self.formation.catch_up_log.is_in_use):
            with group.stopwatch.timing("compute"):
                iterations += call.task.multi_step()
        call.iteration += iterations
        self.reporter.iterations += iterations
        self.reporter.note_progress()
        self.posts.withdraw("state")  # After an exchange, every member has its copy.
        in_group = self.machine.life.in_group
        if in_group and self.formation.mixed and isinstance(group, ConnectedGroup):
            self.formation.align(call, self.machine.life.membership, group)
        call.observe()
        progress = call.progress
        is_timed = in_group and group is first_group and progress.step > steps
        times = group.stopwatch.keep_iteration(iterations, call.task.reading_seconds) if is_timed else None
        if in_group and isinstance(group, ConnectedGroup):
            if times:
                group.balancer.note(times, call.fingerprint)
                self.formation.timing = group.balancer.latest or self.formation.timing
            self._balance(group, progress.step)
        self._last_progress = self.clock.now()
        self.recorder.after_iteration(call, self.is_chief)
        if self.is_chief:
            self.history.note(progress)
            is_needed = call.trained_model is not None and call.task.needs_checkpoint
            if self.writer and (is_needed or group is not first_group or self.writer.due):
                self._submit(self.writer, make_checkpoint(self.journal, call))
                if is_needed:
                    self.writer.flush(HUNG_SECONDS)
        return group

    def _submit(self, writer: CheckpointWriter, checkpoint: Tree) -> None:
        """Starts to write a checkpoint, and the record of the steps before it, which no later worker takes again."""
        writer.submit(checkpoint)
        self.recorder.write_soon()

    def _hand_to_caller(self, call: Call, group: Group) -> Iterations[None]:
        if not call.can_rewind:
            self.redo.begin_iteration(call)
            group = UnbrokenGroup(group, partial(self._replace_group, call), self._note_result)
        with self.formation.catch_up_log.recording(call, group, not self.formation.mixed) as recorded:
            yield self.sections.around(call, recorded)
        self.sections.close()

    def _note_result(self, result: Result) -> None:
        if self.machine.life.in_group and isinstance(self._group, ConnectedGroup):
            self.missed_result.keep(self.redo.section, result, self._group)
        self.formation.auditor.note_result(result)
        self.redo.note_result()
        self.reporter.note_progress()  # One iteration may hold a whole evaluation.

    def _replace_group(self, call: Call, cause: Interrupted) -> Group:
        """Returns the group in which to redo a broken exchange, in the middle of an iteration."""
        broken, section, auditor = self._group, self.redo.section, self.formation.auditor
        assert isinstance(broken, ConnectedGroup)
        is_first_break = not broken.is_broken
        broken.break_off(str(cause))
        self.formation.catch_up_log.drop()
        group: Group | None = None
        if isinstance(cause, Disagreement):
            self.recomputer.report(call, cause, section)
            self.machine.handle(events.ResultsDiffered())
        elif is_first_break and (group := self.missed_result.fetch(section, broken, str(cause))):
            pass
        elif formed := self.redo.regroup(call, str(cause)):
            self._group, group = formed, auditor.around_rest(call, formed)
            self.machine.handle(events.GroupFormed(self._describe_new_group(call, formed)))
            self.sections.enter(formed)
        if self.machine.life.stage == Stage.DISPUTING and (group := self.recomputer.attend_within(call, section)):
            return group
        if not group:
            log.info(f"finishing step {call.progress.step + 1} alone, since the next group cannot form within it")
            self.formation.has_gone_alone = True
        self.reporter.start_timer("busy_seconds")
        return group or auditor.around_rest(call, self.formation.solo_group())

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
        self._last_members = set(self.machine.life.membership.member_ids)
        self._tell_share(group, step)
        return Formed(
            number=self.machine.life.membership.number,
            step=step,
            virtual_nodes=len(group.nodes),
            pause_seconds=pause,
            engine=group.engine,
        )

    def _tell_share(self, group: FormedGroup, step: int) -> None:
        if idleness := self._executor.idleness(group.nodes):
            self.reporter.warn(IDLE_DEVICES, idleness)
        else:
            self.reporter.withdraw(IDLE_DEVICES)
        log.info(
            f"from step {step}, worker {self.machine.life.worker} runs virtual nodes "
            f"{group.nodes[0]}-{group.nodes[-1]} in a group of {group.size}"
            f"{f' over {group.engine}' if group.engine else ''}{', as chief' if self.is_chief else ''}"
        )


def _comparing_places(call: Call, group: FormedGroup) -> contextlib.AbstractContextManager[None]:
    """A loop of the script's own can take another branch on one member, for which the others would wait in vain."""
    if call.can_rewind or not isinstance(group, ConnectedGroup):
        return contextlib.nullcontext()
    return group.comparing(lambda: (call.index, call.iteration, int(call.task.epoch), int(call.task.done)))
