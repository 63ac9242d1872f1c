"""The `vf` call that a worker is in."""

from collections.abc import Mapping

from virtualflow.core import codec
from virtualflow.core.codec import Frozen, Tree
from virtualflow.core.errors import FatalError, data_mismatch
from virtualflow.core.protocol.fingerprint import differences, without_data
from virtualflow.core.protocol.journal import CallRecord
from virtualflow.core.protocol.peer_messages import CallState
from virtualflow.core.task import Group, StepRecord, Task
from virtualflow_api.messages import Progress


class Call:
    """One `vf` call of the script: its task, its place among the calls, and how many iterations it has run."""

    def __init__(
        self, index: int, task: Task, trained_model: int | None, script: Mapping[str, str], past: Progress
    ) -> None:
        self.index = index
        self.task = task
        self.trained_model = trained_model
        """The index of the first call that changed the same model, or None if this call changes no model."""
        self.fingerprint = {**script, **task.fingerprint}
        self.iteration = 0
        self.can_rewind = True
        """Whether an iteration can be broken off and run again. The body of a script's own loop cannot."""
        self._begun = False
        self.finished_here = False
        """Whether this worker ran the call to its end, and so has its final state without loading it."""
        self.data_position: Tree = None
        self._past = past
        self._own = Progress()

    def observe(self) -> None:
        """Copies the task's data position and progress, so that other threads can read them safely."""
        self.data_position, self._own = self.task.data_position, self.task.progress

    @property
    def progress(self) -> Progress:
        """The job's progress, with steps counted over this call and all earlier ones."""
        own, past = self._own, self._past
        if not (own.step or own.total_steps or own.digest):
            return past
        total = None if own.total_steps is None else past.step + own.total_steps
        update = {"step": past.step + own.step, "total_steps": total, "digest": own.digest or past.digest}
        non_finite = past.non_finite_step
        # A loss that is not finite from this call's first step on only continues what an earlier call began.
        if own.non_finite_step and not (non_finite and own.non_finite_step == 1):
            non_finite = past.step + own.non_finite_step
        return own.model_copy(update={**update, "non_finite_step": non_finite})

    @property
    def frozen(self) -> dict[str, Frozen]:
        """The frozen arrays that this worker has already and so need not be sent, by name."""
        return {name: each for part in self.task.parts.values() for name, each in getattr(part, "frozen", {}).items()}

    def take_step_records(self) -> list[StepRecord]:
        """Returns the records of the steps since it was last asked, numbered over all calls."""
        taken = self.task.take_step_records() if self.trained_model is not None else []
        return [each._replace(step=self._past.step + each.step) for each in taken] if self._past.step else taken

    def begin(self, group: Group) -> None:
        if not self._begun:
            self._begun = True
            self.task.begin(group)

    def save(self) -> CallState:
        return CallState(iteration=self.iteration, parts={name: part.save() for name, part in self.task.parts.items()})

    def load(self, state: CallState) -> CallState:
        """Loads the state into the task, and returns it with its frozen arrays filled in."""
        state = CallState(iteration=state.iteration, parts=codec.filled_in(state.parts, self.frozen))
        for name, part in list(self.task.parts.items()):
            if name in state.parts:
                part.load(state.parts[name])
        self.iteration = state.iteration
        return state

    def finish(self, group: Group, chief: int | None) -> CallRecord:
        """Ends the task, and returns the record of the call for the journal."""
        task = self.task
        result = task.finish(group)
        self.observe()
        parts = {
            name: task.parts[name].save() for name in (task.script_parts if self.trained_model is None else task.parts)
        }
        return CallRecord(
            fingerprint=self.fingerprint,
            result=result,
            progress=self.progress.to_dict(),
            trained_model=self.trained_model,
            parts=None if self.trained_model is None else parts,
            script_parts={name: parts[name] for name in task.script_parts},
            chief=chief,
        )

    def must_match(self, fingerprint: Mapping[str, str]) -> None:
        """Raises `FatalError` if this worker's call differs from the one that has this fingerprint."""
        if different := differences(self.fingerprint, fingerprint):
            if not differences(without_data(self.fingerprint), fingerprint):
                raise data_mismatch(f"data differ in vf call {self.index + 1}, in: {different}")
            raise FatalError(
                f"In vf call {self.index + 1}, this worker differs from the rest of the job in: {different}. All "
                "workers must run the same script, and make the same vf calls in the same order.",
                reason="FingerprintMismatch",
            )
