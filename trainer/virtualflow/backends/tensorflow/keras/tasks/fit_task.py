"""Keras's loop over epochs, as a task of the elastic loop."""

import contextlib
from collections.abc import Callable, Collection, Container, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from virtualflow.backends.tensorflow import runtime
from virtualflow.backends.tensorflow.data.cursor import DataCursor
from virtualflow.backends.tensorflow.internals.keras_optimizers import optimized_variables
from virtualflow.backends.tensorflow.keras.callbacks.callback_list import Callbacks, trained_variables
from virtualflow.backends.tensorflow.keras.callbacks.saved_files import files
from virtualflow.backends.tensorflow.keras.state.fingerprint import describe_loss, describe_optimizers
from virtualflow.backends.tensorflow.keras.state.learning_rates import LearningRates
from virtualflow.backends.tensorflow.keras.state.model_changes import ModelChanges
from virtualflow.backends.tensorflow.keras.tasks.base_task import KerasTask, reportable
from virtualflow.backends.tensorflow.keras.tasks.inspection import Dissector, EachNodeTried, NodesFailed
from virtualflow.backends.tensorflow.keras.tasks.statistics import FactFinder
from virtualflow.backends.tensorflow.keras.tasks.step_loop import StepLoop
from virtualflow.backends.tensorflow.keras.tracing.compilation import compiled_step, forget_traces
from virtualflow.backends.tensorflow.keras.variables import Variables, digest, optimizers_of, trained_state
from virtualflow.backends.tensorflow.step.batch import Batch, checksum
from virtualflow.backends.tensorflow.step.compiled import CompiledStep
from virtualflow.backends.tensorflow.step.node.effects import metric_variables, unique
from virtualflow.backends.tensorflow.step.streams import Stream
from virtualflow.core import codec
from virtualflow.core.codec import Frozen, Tree
from virtualflow.core.errors import WEIGHTS_MISMATCH, FatalError
from virtualflow.core.task import Group, StepRecord, Summands
from virtualflow_api.messages import CHECKPOINT_MISMATCH, Progress


@dataclass(frozen=True)
class Schedule:
    epochs: range
    steps_per_epoch: int | None
    validation_steps: int | None
    validation_freq: int | Container[int]

    @property
    def fingerprint(self) -> dict[str, str]:
        every = self.validation_freq
        listed = sorted(map(int, every)) if isinstance(every, Collection) else "custom"
        return {
            "epochs": f"{self.epochs.start} to {self.epochs.stop}",
            "steps_per_epoch": str(self.steps_per_epoch),
            "validation_steps": str(self.validation_steps),
            "validation_freq": str(every if isinstance(every, int) else listed),
        }

    def validates(self, epoch: int) -> bool:
        every = self.validation_freq
        return (epoch + 1) % every == 0 if isinstance(every, int) else epoch + 1 in every


def _traced_steps(
    model: keras.Model, cursor: DataCursor, virtual_nodes: int, class_weight: Mapping[int, float] | None
) -> dict[str, CompiledStep]:
    return {
        role: compiled_step(model, role, source, virtual_nodes, class_weight if role == "train" else None)
        for role, source in cursor.sources.items()
    }


class FitTask(KerasTask):
    """One `vf.fit`. An epoch has the periods new, train, validate and vote. In the last, all agree whether to go on.

    The script may have loaded this call's first weights from a file that this call will overwrite. Then the period
    start comes first, a tick in which nothing happens, so that the job can store these weights while it still has both.
    """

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
        self._schedule = schedule
        limits = {"train": schedule.steps_per_epoch, "test": schedule.validation_steps}
        for role, step in steps.items():
            self.add(StepLoop(role, model, step, cursor, callbacks, stream, virtual_nodes, limits[role]))
        self._train = self.loops[0]
        self._epoch = schedule.epochs.start
        job = runtime.current()
        first_period = "start" if callbacks.overwrite_models and job.worker and not job.busy else "new"
        self._period = first_period if schedule.epochs else "done"
        self.needs_checkpoint = False
        self._begun = False
        self._logs: dict[str, Any] = {}
        self._digest: str | None = None
        self._facts: list[StepRecord] = []
        """Of steps that an earlier trace has run, until they are taken."""

        changes = ModelChanges(model, callbacks.stateful, self._retrace)
        callbacks.after_hook = changes.follow
        self.parts = {"model_changes": changes, **self.parts}
        self.parts["optimizer"] = Variables("optimizer", [])
        self.parts["other_variables"] = Variables("variables outside the model", [])
        self._use(steps)
        self._first_optimizers = self._optimizers
        self.parts["learning_rates"] = self._rates = LearningRates(self._optimizers)
        if job.worker and not job.busy:
            self.weights.note_frozen()
            self._train.facts = FactFinder(self._step, virtual_nodes)
        self.parts["files"] = files()
        self.parts["position"] = self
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
        """Follows a callback that has compiled the model again."""
        forget_traces(self.model)
        self._use(steps := self._trace())
        describe_optimizers(self._optimizers)  # A later call's fingerprint has them as they are now.
        self.callbacks.trained |= trained_variables(self.model)
        if self._train.facts:
            self._facts += self._train.facts.take()
            self._train.facts = FactFinder(self._step, self.virtual_nodes)
        for loop in self.loops:
            loop.replace_step(steps[loop.role])
            loop.try_out(runtime.current().executor)

    def save(self) -> Tree:
        position = {"epoch": self._epoch, "stage": self._period, "begun": self._begun}
        return position | {"logs": plain(self._logs), "error": self.error}

    def load(self, saved: Tree) -> None:
        self._epoch, self._period, self._begun = saved["epoch"], saved["stage"], saved["begun"]
        self._logs, self.error = dict(saved["logs"]), saved.get("error")
        if (
            self._period == "done"
            and not self.error
            and self._epoch in self._schedule.epochs
            and not self._train.stop_flag
        ):
            self._period = "new"  # The script now asks for more epochs than the one that saved this.

    def take_up(self, saved_fingerprint: Mapping[str, str]) -> list[str]:
        if not self.done and self._epoch >= self._schedule.epochs.stop:
            raise FatalError(
                f"The checkpoint is in epoch {self._epoch + 1}, and the script asks for only "
                f"{self._schedule.epochs.stop}. Ask for more epochs, or use resume: Never to start afresh.",
                CHECKPOINT_MISMATCH,
            )
        has_changed = self._rates.apply_changes(self.fingerprint["optimizer"], saved_fingerprint.get("optimizer", ""))
        if has_changed and self._optimizers != self._first_optimizers:
            raise FatalError(
                "The script has another learning rate than the checkpoint, but a callback has since replaced that "
                "optimizer. Undo the change, or use resume: Never to start afresh.",
                CHECKPOINT_MISMATCH,
            )
        return ["learning rate"] * has_changed

    @property
    def done(self) -> bool:
        return self._period == "done" or bool(self.error)

    @property
    def progress(self) -> Progress:
        batches = self.cursor.sources["train"].batches
        per_epoch = self._schedule.steps_per_epoch or batches
        total = per_epoch and per_epoch * len(self._schedule.epochs)
        return Progress(
            step=self._train.steps,
            total_steps=self._train.steps if self.done else total,
            metrics=reportable(self._logs | self._train.logs),
            examples_per_second=self.throughput.at(self._train.examples),
            digest=self._digest,
            non_finite_step=self._train.non_finite_step,
        )

    def prepare(self, ahead: Callable[[], Tree]) -> None:
        if ahead() is not None:  # A group is training, and should not have to wait for this worker's first update.
            written = Variables("step", self._step.variables)
            before = written.save()
            self._step.try_update()
            if self._train.facts:
                self._train.facts.try_out()
            written.load(before)
        super().prepare(ahead)

    def checksum(self) -> int | None:
        return None if self._period == "vote" else super().checksum()  # An epoch's callbacks may keep anything.

    def missed_hooks(self) -> list[tuple[Any, ...]]:
        hooks: list[tuple[Any, ...]] = [("on_train_begin", {})] if self._begun else []
        if self._period in ("train", "validate"):
            hooks.append(("on_epoch_begin", self._epoch, {}))
        if self._period == "validate":
            hooks.append(("on_test_begin", {}))
        return hooks

    def enter(self, group: Group) -> None:
        super().enter(group)
        if not self._begun:
            self.callbacks.start_files()
            self.callbacks.call("on_train_begin", {})
            self._begun = True
            self.note_set_up()

    def advance(self, group: Group) -> None:
        self.enter(group)
        self.needs_checkpoint = self._period == "start"
        if self._period == "start":
            group.sum(lambda node: [tf.zeros([1])], [0])
            self._period = "new"
            return
        if self._period == "new":
            self.model.reset_metrics()
            self.callbacks.call("on_epoch_begin", self._epoch, {})
            self._period = "train"
        if self._period == "train":
            if self._train.advance(group):
                self._end_training()
        elif self._period == "validate":
            if self.loops[1].advance(group):
                self._end_validation()
        else:
            self._vote(group)

    def multi_step(self) -> int:
        return self._train.multi_step(self._step) if self._period == "train" else 0

    def _end_training(self) -> None:
        self._logs = dict(self._train.logs)
        if len(self.loops) > 1 and self._schedule.validates(self._epoch):
            self._period = "validate"
            self.loops[1].stop_flag = False
            self.callbacks.call("on_test_begin", {})
            self.model.reset_metrics()
        else:
            self._end_epoch()

    def _end_validation(self) -> None:
        self.cursor.restart("test")
        logs = dict(self.loops[1].logs)
        self.callbacks.call("on_test_end", logs)
        self._logs |= {f"val_{name}": value for name, value in logs.items()}
        self._end_epoch()

    def _end_epoch(self) -> None:
        self.callbacks.call("on_epoch_end", self._epoch, self._logs)
        self._period = "vote"
        if (epochs := self._epoch + 1 - self._schedule.epochs.start) & (epochs - 1) == 0:  # After 1, 2, 4 ...
            self.check_state_can_travel()

    def _vote(self, group: Group) -> None:
        nothing = [tf.zeros([1])]
        # Callbacks are the one thing that can change a worker's weights behind the group's back.
        state = codec.checksum(list(self.variable_checksums().values()))[:6] if group.size > 1 else "0"
        words = group.sum(lambda node: nothing, [int(self._train.stop_flag), int(state, 16)]).words
        if len({state for _, state in words}) > 1:
            raise FatalError(
                f"The workers' weights differ after epoch {self._epoch + 1}. A callback that changes weights or the "
                "learning rate must do the same on every worker: keep it clear of vf.is_chief() and of the clock.",
                WEIGHTS_MISMATCH,
            )
        self._train.stop_flag = any(stop for stop, *_ in words)
        self._epoch += 1
        self._period = "new" if self._epoch in self._schedule.epochs and not self._train.stop_flag else "done"

    @property
    def trains_next(self) -> bool:
        return self._period in ("new", "train")

    @property
    def watched(self) -> list[str]:
        return [variable.path for variable in self._step.step_statistics.watched]

    def state_checksum(self) -> str:
        """Frozen weights are read too, since memory can change without a write."""
        return codec.checksum(Variables("state", trained_state(self.model)).checksums())

    def variable_checksums(self) -> dict[str, str]:
        checksums: dict[str, str] = {}
        for variable in trained_state(self.model):
            name, value = variable.path, self.weights.value(variable)
            while name in checksums:
                name += " (another)"
            checksums[name] = value.name if isinstance(value, Frozen) else codec.checksum(value)
        return checksums

    def refuse_other_data(self, words: list[list[int]]) -> None:
        self._train.refuse_other_data(words)

    def run_sample(self) -> tuple[str, list[Summands]]:
        sample = self._train.sample()
        return str(checksum(sample.node(0))), list(self._step.results(sample))

    def take_step_records(self) -> list[StepRecord]:
        earlier, self._facts = self._facts, []
        return earlier + (self._train.facts.take() if self._train.facts else [])

    def inspect_step(self, group: Group, save_in: Path | None) -> dict[str, Any]:
        dissector, epoch = Dissector(self._step, self.virtual_nodes), self._epoch

        def see(batch: Batch) -> None:
            dissector.batch = batch
            if save_in:
                dissector.save(save_in, self.cursor.sources["train"].layout, self.weights)

        self._train.on_batch, self._step.on_node, self._step.on_sums = see, dissector.hear_node, dissector.hear_sums
        with contextlib.suppress(NodesFailed):
            self.advance(EachNodeTried(group, dissector.errors))
        return dissector.findings() | {"epoch": epoch + 1}

    def finish(self, group: Group) -> Tree:
        if self.error:
            self._digest = digest(self.model)
            return {"error": self.error, "data": self.cursor.save("end"), "files": self.callbacks.place_files()}
        self.enter(group)
        optimizer = getattr(self.model, "optimizer", None)
        if optimizer is not None and optimizer in self._optimizers and self._schedule.epochs.stop > 0:
            optimizer.finalize_variable_values(optimized_variables(optimizer))
        self.check_state_can_travel()
        placed = self.callbacks.place_files()
        self.callbacks.call("on_train_end", self._logs)
        self._digest = digest(self.model)
        history = self.callbacks.history
        return {
            "epoch": list(history.epoch),
            "history": plain(history.history),
            "data": self.cursor.save("end"),
            "files": placed,
        }


def plain(logs: Any) -> Any:
    """Callbacks may add tensors, or anything else, to the logs."""
    if isinstance(logs, dict):
        return {name: plain(value) for name, value in logs.items()}
    if isinstance(logs, list | tuple):
        return [plain(value) for value in logs]
    if hasattr(logs, "numpy"):
        return logs.numpy()
    return logs if logs is None or isinstance(logs, int | float | str | np.ndarray | np.generic) else str(logs)
