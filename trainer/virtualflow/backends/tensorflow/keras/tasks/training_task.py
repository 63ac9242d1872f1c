"""The traced steps of a `vf.fit` and the state that they train, as checkpoints, audits and replays need them."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import keras

from virtualflow.backends.tensorflow.keras.callbacks.callback_list import Callbacks, trained_variables
from virtualflow.backends.tensorflow.keras.callbacks.saved_files import files
from virtualflow.backends.tensorflow.keras.state.fingerprint import describe_loss, describe_optimizers
from virtualflow.backends.tensorflow.keras.state.learning_rates import LearningRates
from virtualflow.backends.tensorflow.keras.state.model_changes import ModelChanges
from virtualflow.backends.tensorflow.keras.tasks.base_task import KerasTask
from virtualflow.backends.tensorflow.keras.tasks.inspection import InspectingObserver
from virtualflow.backends.tensorflow.keras.tasks.schedule import Schedule
from virtualflow.backends.tensorflow.keras.tasks.step_loop import StepLoop
from virtualflow.backends.tensorflow.keras.tracing.compilation import compiled_step, forget_traces
from virtualflow.backends.tensorflow.keras.variables import Variables, optimizers_of, trained_state
from virtualflow.backends.tensorflow.step.compiled import CompiledStep
from virtualflow.backends.tensorflow.step.node.effects import metric_variables, unique
from virtualflow.backends.tensorflow.step.recording import Recording
from virtualflow.core import codec, runtime
from virtualflow.core.audit.inspection import Inspector
from virtualflow.core.codec import Frozen, Tree
from virtualflow.core.data.cursor import DataCursor
from virtualflow.core.data.leaves import checksum
from virtualflow.core.errors import FatalError
from virtualflow.core.state.observation import with_unique_names
from virtualflow.core.streams import Stream
from virtualflow.core.task import Group, StepRecord, Summands
from virtualflow_api.messages import CHECKPOINT_MISMATCH


def _traced_steps(
    model: keras.Model, cursor: DataCursor, virtual_nodes: int, class_weight: Mapping[int, float] | None
) -> dict[str, CompiledStep]:
    return {
        role: compiled_step(model, role, source, virtual_nodes, class_weight if role == "train" else None)
        for role, source in cursor.sources.items()
    }


class TrainingTask(KerasTask):
    """A task that trains a model. It follows changes to the model, and `FitTask` adds the loop over epochs."""

    script_parts = *KerasTask.script_parts, "learning_rates", "model_changes"

    def __init__(
        self,
        model: keras.Model,
        cursor: DataCursor,
        callbacks: Callbacks,
        stream: Stream,
        virtual_nodes: int,
        schedule: Schedule,
        class_weight: Mapping[int, float] | None,
    ) -> None:
        self._trace = partial(_traced_steps, model, cursor, virtual_nodes, class_weight)
        steps = self._trace()
        super().__init__("fit", model, cursor, callbacks, stream, virtual_nodes)
        self.trained_model = model
        limits = {"train": schedule.steps_per_epoch, "test": schedule.validation_steps}
        for role, step in steps.items():
            self.add(StepLoop(role, model, step, cursor, callbacks, stream, virtual_nodes, limits[role]))
        self._train = self.loops[0]

        changes = ModelChanges(model, callbacks.stateful, self._retrace)
        callbacks.after_hook = changes.follow
        self.parts = {"model_changes": changes, **self.parts}
        self.parts["optimizer"] = Variables("optimizer", [])
        self.parts["other_variables"] = Variables("variables outside the model", [])
        self._use(steps)
        self._first_optimizers = self._optimizers
        self.parts["learning_rates"] = self._rates = LearningRates(self._optimizers)
        if (job := runtime.current()).worker and not job.busy:
            self.weights.note_frozen()
            self._train.recording = Recording(self._step, virtual_nodes)
        self.parts["files"] = files()
        self.fingerprint |= {"optimizer": describe_optimizers(self._optimizers), "loss": describe_loss(model)}

    def _use(self, steps: Mapping[str, CompiledStep]) -> None:
        """Makes the state hold the variables of these steps."""
        model, self._step = self.model, steps["train"]
        self._optimizers = self._step.optimizers
        optimizers = unique([*self._optimizers, *optimizers_of(model)])
        slots = [variable for optimizer in optimizers for variable in optimizer.variables]
        metrics = metric_variables(model)
        taken = {id(variable.value) for variable in (*model.variables, *slots, *metrics)}
        others = unique(v for step in steps.values() for v in step.variables if id(v) not in taken)
        self.set_variables(metrics=metrics, optimizer=slots, other_variables=others)

    def _retrace(self) -> None:
        """Traces the steps again, after a callback has compiled the model again."""
        forget_traces(self.model)
        self._use(steps := self._trace())
        describe_optimizers(self._optimizers)  # A later call's fingerprint has them as they are now.
        self.callbacks.trained |= trained_variables(self.model)
        if self._train.recording:
            self._train.recording.statistics = self._step.step_statistics
        for loop in self.loops:
            loop.replace_step(steps[loop.role])
            loop.warm_up(runtime.current().executor)

    def take_up(self, saved_fingerprint: Mapping[str, str]) -> list[str]:
        has_changed = self._rates.apply_changes(self.fingerprint["optimizer"], saved_fingerprint.get("optimizer", ""))
        if has_changed and self._optimizers != self._first_optimizers:
            raise FatalError(
                "The script has another learning rate than the checkpoint, but a callback has since replaced that "
                "optimizer. Undo the change, or use resume: Never to start afresh.",
                CHECKPOINT_MISMATCH,
            )
        return ["learning rate"] * has_changed

    def prepare(self, ahead: Callable[[], Tree]) -> None:
        if ahead() is not None:  # A group is training, and should not have to wait for this worker's first update.
            written = Variables("step", self._step.variables)
            before = written.save()
            self._step.warm_up_update()
            if self._train.recording:
                self._train.recording.statistics.warm_up()
            written.load(before)
        super().prepare(ahead)

    @property
    def watched(self) -> list[str]:
        return [variable.path for variable in self._step.step_statistics.watched]

    def state_checksum(self) -> str:
        """Reads the frozen weights too, since faulty memory can change without a write."""
        return codec.checksum(Variables("state", trained_state(self.model)).checksums())

    def variable_checksums(self) -> dict[str, str]:
        def of(variable: keras.Variable) -> str:
            value = self.weights.value(variable)
            return value.name if isinstance(value, Frozen) else codec.checksum(value)

        return with_unique_names((variable.path, of(variable)) for variable in trained_state(self.model))

    def refuse_other_data(self, words: list[list[int]]) -> None:
        self._train.refuse_other_data(words)

    def run_sample(self) -> tuple[str, list[Summands]]:
        sample = self._train.sample()
        return str(checksum(sample.node(0))), list(self._step.results(sample))

    def take_step_records(self) -> list[StepRecord]:
        return self._train.recording.take() if self._train.recording else []

    def inspect_step(self, group: Group, save_in: Path | None) -> dict[str, Any]:
        inspector, layout, before = (
            Inspector(self.virtual_nodes),
            self.cursor.sources["train"].layout,
            self._train.observer,
        )
        self._train.observer = InspectingObserver(inspector, self._step.phases, layout, self.weights, save_in)
        try:
            inspector.run(self.advance, group)
        finally:
            self._train.observer = before
        return inspector.findings()
