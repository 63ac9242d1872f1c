"""The script's `vf` calls, in order: passing those that the job has finished, and taking part in the others."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from virtualflow.core.audit.step_recorder import StepRecorder
from virtualflow.core.call import Call
from virtualflow.core.checkpoint.resumption import Resumption
from virtualflow.core.checkpoint.trained_models import TrainedModels
from virtualflow.core.codec import Tree
from virtualflow.core.errors import FatalError
from virtualflow.core.group.peer_poll import GroupStatus, PeerPoll
from virtualflow.core.group.posts import Posts
from virtualflow.core.host.host import Host
from virtualflow.core.host.reporter import Reporter
from virtualflow.core.host.state_machine import StateMachine
from virtualflow.core.open_call import Iterations
from virtualflow.core.output.job_output import JobOutput
from virtualflow.core.protocol.chief import ChiefDuty
from virtualflow.core.protocol.journal import Journal
from virtualflow.core.protocol.lifecycle import Stage
from virtualflow.core.storage.retry import StorageRetry
from virtualflow.core.task import Task
from virtualflow.core.worker.chase import GroupChase
from virtualflow.core.worker.elastic_loop import ElasticLoop
from virtualflow_api.messages import (
    Progress,
)


@dataclass
class ScriptCalls:
    """Knows where in its script this worker is, and whether it is the chief there."""

    host: Host
    machine: StateMachine
    journal: Journal
    reporter: Reporter
    resumption: Resumption
    output: JobOutput
    recorder: StepRecorder
    posts: Posts
    poll: PeerPoll
    chase: GroupChase
    loop: ElasticLoop
    retrying: StorageRetry
    leave: Callable[[], NoReturn]

    def __post_init__(self) -> None:
        self.count = 0
        """How many calls the script has got past, which is also the index of the script section that it is in."""
        self.current: Call | None = None
        """The call that this worker is in, unless the job has finished it."""
        self._chief = ChiefDuty(self.journal)
        self._trained_models = TrainedModels(self.journal)
        self._asked_while_stopped = False
        """Whether the script has asked for the chief since an error that it may yet catch."""

    def iterations(self, task: Task, can_rewind: bool) -> Iterations[Tree]:
        """Makes the next call. Its result comes from taking part in it, or from the journal if the job is past it."""
        self.go_on()
        if failure := self.machine.life.failure:
            raise FatalError("An earlier vf call raised an error, so this worker cannot go on.") from failure
        index, journal = self.count, self.journal
        if journal.has_finished(index):
            self.chase.look_ahead(index)
        status = None if journal.has_finished(index) else self._learn_progress()
        if self._chief.ends_as_chief(index, self.machine.life):
            self.output.end_script_section(index)
        self.output.copy.set_author(False)
        self.output.copy.touch()
        call = Call(index, task, self._trained_models.of(task.trained_model, index), self.host.script, journal.progress)
        call.can_rewind = can_rewind
        saved = None if status or self.machine.life.holds_state else self.resumption.resume(call)
        data_position, saved = saved and saved.data_position, None
        if not journal.has_finished(index):
            yield from self._take_part(call, status, data_position)
        result = self.resumption.pass_call(call)
        self.count += 1
        self.reporter.note_progress()
        return result

    def is_done_with(self, model: object) -> bool:
        """Whether the job is past the next call, and past the script's last use of this model."""
        self.go_on()
        index = self.count
        finished = self.journal.has_finished(index) or self.resumption.has_finished(index)
        return finished and self._trained_models.first_call(model, index) in self.journal.released

    def checks_data(self, reads_weights: bool) -> bool:
        """Asks `Resumption.checks_data` about the next call, unless live workers have finished that call."""
        self.go_on()
        return not self.journal.has_finished(self.count) and self.resumption.checks_data(self.count, reads_weights)

    def is_chief(self) -> bool:
        if self.current:
            return self.loop.acts_as_chief()
        if self.loop.stopped:  # This may be a `finally` block, with the error on its way up.
            self._asked_while_stopped = True
            return self.loop.is_chief
        if not self._chief.has_decided(self.count):
            self._learn_progress()
            self.output.copy.set_author(self._chief.is_chief(self.count, self.machine.life))
        return self._chief.is_chief(self.count, self.machine.life)

    def completes_job(self) -> bool:
        """Whether the job is complete, given that this worker's script has ended."""
        return self._chief.completes_job(self.count, self.machine.life)

    @property
    def progress(self) -> Progress:
        return call.progress if (call := self.current) else self.journal.progress

    def go_on(self) -> None:
        """Is called when the script makes a further call or ends, and so has caught any error that ended the last."""
        if self.loop.stopped:
            self.loop.accept_stop()
            self.count += 1
            if self._asked_while_stopped:
                self._chief.is_chief(self.count, self.machine.life)  # Notes that the section has code for a chief.
            self._asked_while_stopped = False

    def _take_part(self, call: Call, status: GroupStatus | None, data_position: Tree) -> Iterations[None]:
        self.current = call
        self.chase.end()
        try:
            if status and status.call and status.call.index == call.index:
                call.must_match(status.call.fingerprint)
                self.loop.formation.catch_up_client.announce(call)
            call.task.prepare(lambda: self.poll.data_position(call.index) or data_position)
            yield from self.loop.run(call)
            if self.machine.life.stage == Stage.EXITING:
                self.leave()
        except Exception:
            self.recorder.flush()  # The steps before an error are those that one would want to replay.
            raise
        finally:
            self.current = None
            self.posts.withdraw_all()

    def _learn_progress(self) -> GroupStatus | None:
        """Learns what the job has done, from its workers or else its checkpoint."""
        if self.machine.life.holds_state:
            return None
        if (status := self.poll.poll()) is None:
            self.retrying(self.resumption.refresh)
        return status
