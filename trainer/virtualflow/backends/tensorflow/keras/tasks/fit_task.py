"""Keras's loop over epochs, as a task of the elastic loop."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from virtualflow.backends.tensorflow.internals.keras_optimizers import optimized_variables
from virtualflow.backends.tensorflow.keras.callbacks.callback_list import Callbacks
from virtualflow.backends.tensorflow.keras.tasks.schedule import Schedule
from virtualflow.backends.tensorflow.keras.tasks.training_task import TrainingTask
from virtualflow.backends.tensorflow.keras.variables import digest
from virtualflow.core import runtime
from virtualflow.core.audit.epoch_vote import vote_after_epoch
from virtualflow.core.codec import Tree
from virtualflow.core.data.cursor import DataCursor
from virtualflow.core.errors import FatalError
from virtualflow.core.progress import reportable
from virtualflow.core.streams import Stream
from virtualflow.core.task import Group
from virtualflow_api.messages import CHECKPOINT_MISMATCH, Progress


class FitTask(TrainingTask):
    """One `vf.fit`. An epoch passes through the periods "new", "train", "validate" and "vote".

    In the vote, the members agree whether to go on. If the script may have loaded the first weights from a file that
    this call will overwrite, the period "start" comes first. That is an iteration in which nothing happens, so that the
    job can store those weights while it still has the file too.
    """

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
        super().__init__(model, cursor, callbacks, stream, virtual_nodes, schedule, class_weight)
        self._schedule = schedule
        self._epoch = schedule.epochs.start
        job = runtime.current()
        first_period = "start" if callbacks.overwrite_models and job.worker and not job.busy else "new"
        self._period = first_period if schedule.epochs else "done"
        self._begun = False
        self._logs: dict[str, Any] = {}
        self._digest: str | None = None
        self.parts["position"] = self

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
        return super().take_up(saved_fingerprint)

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
            self.reading_seconds = self._train.reading_seconds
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
        if (epochs := self._epoch + 1 - self._schedule.epochs.start) & (epochs - 1) == 0:  # That is 1, 2, 4 and so on.
            self.check_state_can_travel()

    def _vote(self, group: Group) -> None:
        self._train.stop_flag = vote_after_epoch(self, group, self._epoch, self._train.stop_flag, [tf.zeros([1])])
        self._epoch += 1
        self._period = "new" if self._epoch in self._schedule.epochs and not self._train.stop_flag else "done"

    @property
    def trains_next(self) -> bool:
        return self._period in ("new", "train")

    def inspect_step(self, group: Group, save_in: Path | None) -> dict[str, Any]:
        return {"epoch": self._epoch + 1} | super().inspect_step(group, save_in)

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
    """Returns logs as values that can be saved. Callbacks may have added tensors to them, or anything else."""
    if isinstance(logs, dict):
        return {name: plain(value) for name, value in logs.items()}
    if isinstance(logs, list | tuple):
        return [plain(value) for value in logs]
    if hasattr(logs, "numpy"):
        return logs.numpy()
    return logs if logs is None or isinstance(logs, int | float | str | np.ndarray | np.generic) else str(logs)
