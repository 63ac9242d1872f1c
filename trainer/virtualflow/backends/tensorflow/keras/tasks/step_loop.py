"""The loop over batches, with their callbacks: an epoch of training, an evaluation or a prediction."""

import sys
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import keras
import tensorflow as tf

from virtualflow.backends.tensorflow.internals import keras_models
from virtualflow.backends.tensorflow.keras.callbacks.callback_list import Callbacks
from virtualflow.backends.tensorflow.keras.tracing.out_of_memory import (
    ROUNDS,
    UNDIVIDED,
    explained,
    node_sample,
    out_of_memory,
)
from virtualflow.backends.tensorflow.step.compiled import CompiledStep, Logs, Proceed
from virtualflow.backends.tensorflow.step.observer import StepObserver
from virtualflow.backends.tensorflow.step.recording import Recording
from virtualflow.core.codec import Tree
from virtualflow.core.data.cursor import DataCursor
from virtualflow.core.data.source import Batch
from virtualflow.core.errors import FatalError, data_mismatch
from virtualflow.core.executor import Executor
from virtualflow.core.progress import has_non_finite_loss
from virtualflow.core.streams import Stream
from virtualflow.core.task import MAX_WORD, Group

QUICK_SECONDS = 0.003
"""Steps that take less than this gain from running many in one execution."""
QUICK_STEPS_FIRST = 200
"""The loop of many steps takes a moment to trace, so a call must first have made this many quick steps."""
MOST_MULTI_STEP_NODES = 32
MULTI_STEP_SECONDS = 0.05
"""The number of steps in an execution is chosen so that it takes about this long."""


class Step(Protocol):
    """The work that a loop does with each batch: a training step, a test step or a prediction."""

    @property
    def compiled(self) -> list[bool]:
        """Whether XLA compiles the virtual node, for each phase."""

    @property
    def obstacle(self) -> str | None:
        """The reason why XLA does not compile the virtual node, if it was wanted."""

    @property
    def divided(self) -> bool:
        """Whether each virtual node takes only its own rows."""

    @property
    def rounds(self) -> int:
        """How often the nodes wait for each other in the middle of their work."""

    @property
    def check_settings(self) -> Callable[[bool], None]:
        """A check of the traced settings before each epoch. It is told whether the step has never run."""

    def warm_up(self, sample: Batch, executor: Executor) -> None:
        """Makes a dry run on each device, so that TensorFlow optimises the graphs now."""

    def dry_run(self, sample: Batch) -> None:
        """Runs the sample as one virtual node, and discards the result."""

    def run(
        self, group: Group, batch: Batch, stream: Stream, words: Sequence[int], proceed: Proceed, observer: StepObserver
    ) -> Logs | None:
        """Returns None, having changed nothing, if `proceed` declines when it sees all members' `words`."""


class StepLoop:
    """A loop over batches, which is also a part of the training state. `role` is "train", "test" or "predict".

    The callbacks that come before a step run before its exchange, which may be interrupted. `_announced` records that
    they have run, so that the state is whole at that point too, and they do not run twice.
    """

    def __init__(
        self,
        role: str,
        model: keras.Model,
        step: Step,
        cursor: DataCursor,
        callbacks: Callbacks,
        stream: Stream,
        virtual_nodes: int,
        limit: int | None,
    ) -> None:
        self.role = role
        self.step = step
        self._model = model
        self._cursor = cursor
        self._callbacks = callbacks
        self._stream = stream.at(role)
        self._source = cursor.sources[role]
        self._virtual_nodes = virtual_nodes
        self._limit = limit
        self.index = 0
        """The number of steps so far in the current epoch, evaluation or prediction."""
        self.steps = 0
        """The number of steps so far in the whole call."""
        self.examples = 0
        self.reading_seconds = 0.0
        self.non_finite_step: int | None = None
        self.logs: dict[str, Any] = {}
        self.observer = StepObserver()
        self.recording: Recording | None = None
        """This is set in a job's training loop, which records each step."""
        self._announced = False
        self._traced_at = 0
        """How many steps had been run when `step` was traced."""
        self._quick_steps = 0
        self._steps_per_execution = 8
        self.stop_flag = False

    @property
    def stop_flag(self) -> bool:
        return keras_models.stop_flag(self._model, self.role)

    @stop_flag.setter
    def stop_flag(self, value: bool) -> None:
        keras_models.set_stop_flag(self._model, self.role, value)

    def save(self) -> Tree:
        logs = dict(self.logs) if self.role != "predict" else {}
        return {
            "index": self.index,
            "steps": self.steps,
            "logs": logs,
            "announced": self._announced,
            "stop": self.stop_flag,
            "non_finite_step": self.non_finite_step,
            "traced_at": self._traced_at,
        }

    def load(self, saved: Tree) -> None:
        self.index, self.steps, self.logs = saved["index"], saved["steps"], dict(saved["logs"])
        self._announced, self.stop_flag = saved["announced"], saved["stop"]
        self.non_finite_step = saved.get("non_finite_step")
        self._traced_at = saved.get("traced_at", 0)

    def replace_step(self, step: Step) -> None:
        self.step, self._traced_at, self._quick_steps = step, self.steps, 0

    def warm_up(self, executor: Executor) -> None:
        if self.step.obstacle:
            warnings.warn(f"The {self.role} step runs without XLA: {self.step.obstacle}", stacklevel=1)
        try:
            self.step.warm_up(self.sample(), executor)
        except tf.errors.ResourceExhaustedError as error:
            raise out_of_memory(error, self._source, self._virtual_nodes, self.step.dry_run) from error
        except tf.errors.UnimplementedError as error:
            if "determinis" not in error.message.lower():
                raise
            raise FatalError(
                "The model needs an operation that is not deterministic on this device. Replace it, or give up "
                f"equal bits with vf.init(exact=False). TensorFlow said: {error.message[-500:]}"
            ) from error

    def dry_run(self) -> None:
        self.step.dry_run(self.sample())

    def sample(self) -> Batch:
        return node_sample(self._source, self._virtual_nodes)

    def advance(self, group: Group) -> bool:
        """Runs one step, or agrees with the group to stop. Tells whether the loop over batches has ended."""
        stopping = self.stop_flag and self.index > 0 and not self._announced
        if not stopping:
            self._announce()
        if self.index == 0 or self.steps == self._traced_at:
            self.step.check_settings(self.steps == self._traced_at)
        batch = self._cursor.read(self.role, group.nodes)
        self.observer.on_batch(batch)
        votes: list[int] = []

        def proceed(words: list[list[int]]) -> bool:
            self.refuse_other_data(words)
            votes.extend(vote for vote, _ in words)
            return not any(votes)

        words = [int(stopping), batch.checksum() & MAX_WORD if group.size > 1 else 0]
        started = time.perf_counter()
        run = partial(self.step.run, stream=self._stream.at(self.steps), words=words, proceed=proceed)
        try:
            if self.recording:
                logs = self.recording.run(self.steps + 1, run, group, batch, self.observer)
            else:
                logs = run(group, batch, observer=self.observer)
        except tf.errors.ResourceExhaustedError as error:
            if self.step.rounds or (self._virtual_nodes > 1 and not self.step.divided):  # More nodes would not help.
                raise explained(error, ROUNDS if self.step.rounds else UNDIVIDED) from error
            raise out_of_memory(error, self._source, self._virtual_nodes, self.step.dry_run) from error
        self.reading_seconds = batch.reading_seconds()
        ran_out = self._cursor.consume(self.role)
        if logs is None:
            if not all(votes):
                self._announce()  # Members that had not voted to stop ran these callbacks, and all must agree.
            self._announced, self.stop_flag, self.index = False, True, 0
            return True
        self._quick_steps += time.perf_counter() - started < QUICK_SECONDS
        self._count_step(logs, batch.rows)
        self._callbacks.call(f"on_{self.role}_batch_end", self.index - 1, dict(logs))
        if ran_out and self._limit and self.index < self._limit:
            warnings.warn(f"The data ran out after {self.index} of {self._limit} steps. Use .repeat().", stacklevel=1)
        ended = ran_out or self.index == self._limit
        if ended:
            self.index = 0
        return ended

    def multi_step(self, step: CompiledStep) -> int:
        """Runs many quick steps in one execution if no callback would notice, and returns how many.

        It leaves an epoch's last step to `advance`.
        """
        if self._callbacks.watch_steps or self._announced or self.stop_flag or not self.index:
            return 0
        if self._quick_steps < QUICK_STEPS_FIRST or self._virtual_nodes > MOST_MULTI_STEP_NODES:
            return 0
        most = min(self._steps_per_execution, (self._limit or sys.maxsize) - 1 - self.index)
        if not (leaves := self._cursor.peek(self.role, most)):
            return 0
        count, started = len(leaves[0]), time.perf_counter()
        streams = [self._stream.at(self.steps + ahead) for ahead in range(count)]
        if not (results := step.run_many(leaves, streams, with_statistics=bool(self.recording))):
            self._quick_steps = -sys.maxsize
            return 0
        logs, rows = results
        if self.recording:
            self.recording.note_multi_step(self.steps + 1, leaves, rows)
        self._steps_per_execution = max(2, int(count * MULTI_STEP_SECONDS / (time.perf_counter() - started)))
        for values in zip(*logs.values(), strict=True) if logs else [()] * count:
            self._count_step(dict(zip(logs, values, strict=True)), self._source.batch_size)
        self._cursor.skip(self.role, count)
        self._callbacks.pass_steps(count, self.index - 1, dict(self.logs))
        return count

    def _count_step(self, logs: Logs, rows: int) -> None:
        if has_non_finite_loss(logs) and not has_non_finite_loss(self.logs):
            self.non_finite_step = self.steps + 1
        self._announced, self.logs = False, logs
        self.index += 1
        self.steps += 1
        self.examples += rows

    def _announce(self) -> None:
        if not self._announced:
            self._callbacks.call(f"on_{self.role}_batch_begin", self.index, {})
            self._announced = True

    def refuse_other_data(self, words: list[list[int]]) -> None:
        if len({member[1] for member in words}) > 1:
            raise data_mismatch(f"{self.role} data differ at step {self.steps}")
