"""Runs the script's loop as the iterations of a call, and brings it to the position of any state that is loaded.

A `for` body can be neither rewound nor entered midway. So a worker that is given another position seeks it: the script
runs on, `vf.epochs` yields the position's epoch, and the passes before the position are empty. Once the script is
there, the state is loaded again, which undoes whatever that code has done.
"""

import contextlib
import math
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch

from virtualflow.backends.torch import gpu_setup
from virtualflow.backends.torch.internals import compiler
from virtualflow.backends.torch.loop import current, randomness
from virtualflow.backends.torch.loop.checks import Checks
from virtualflow.backends.torch.loop.passes import Pass
from virtualflow.backends.torch.loop.recording import Recording
from virtualflow.backends.torch.loop.task import LoopTask
from virtualflow.core import runtime
from virtualflow.core.codec import Tree
from virtualflow.core.errors import FatalError, data_mismatch, out_of_step
from virtualflow.core.protocol.fingerprint import differences
from virtualflow.core.state.callback_errors import describe_error, rebuild_error
from virtualflow.core.state.for_statement import ForStatement
from virtualflow.core.streams import Stream
from virtualflow.core.task import Group

_LONG_ITERATION = 10
"""After so many batches in one iteration, the job's owner is told what keeps them there."""


class Driver:
    """Implements `current.Training` for one `vf.epochs` call."""

    def __init__(self, epochs: int, state: Sequence[Any], loop: ForStatement) -> None:
        self._job = job = runtime.current()
        self._loop = loop
        self.task = task = LoopTask(epochs, state, loop)
        self.parameters, self.modules = task.inventory.parameters, task.inventory.modules
        self._position, self._checks = task.position, Checks(task, loop.line)
        self._loaders = {id(each): name for name, each in task.inventory.loaders.items()}
        self._stream = Stream((job.seed, job.calls))
        self._epoch, self._passes, self._evaluations = -1, 0, 0
        """Where the script is, which is not the position while it seeks."""
        self._leader: weakref.ref[Pass] | None = None
        self._group: Group | None = None
        self._backwards, self._loss = 0, None
        self._obstacle: str | None = None
        self._has_moved = self._seeks_from_top = self._has_failed = False
        compiler.fix_compilation()
        gpu_setup.follow(list(self.parameters.values()))
        self._context = contextlib.ExitStack()
        self._context.enter_context(randomness.kept())
        self._context.callback(task.data.close)
        self._call = self._context.enter_context(job.open(task, job.virtual_nodes or 1))
        current.set_running(self)

    # What `vf.backward` and `vf.evaluate` use.

    @property
    def is_seeking(self) -> bool:
        return self._job.is_repeating

    @property
    def group(self) -> Group | None:
        return self._group if self._job.worker and not self.is_seeking else None

    @property
    def recording(self) -> Recording | None:
        return self.task.recording if self.group else None

    @property
    def step(self) -> int:
        return self._position.step

    @property
    def notes(self) -> dict[str, Tree]:
        return self._position.notes

    def expect_steps(self, most: int) -> None:
        self.task.most_steps = most

    def next_stream(self) -> Stream:
        self._backwards += 1
        return self._stream.at("step", self.step, self._backwards - 1)

    def report(self, loss: torch.Tensor, rows: int) -> None:
        self._position.examples += rows if self._loss is None else 0
        self._loss = loss.detach().clone()
        if self._backwards >= _LONG_ITERATION and self._obstacle and self._job.worker and not self._leading():
            self._job.warn("LongIterations", self._obstacle)
            self._obstacle = None

    def evaluation(self, evaluate: Callable[[Stream], dict[str, Any]]) -> dict[str, Any]:
        """Returns `evaluate(stream)`, or what that gave the group if this worker is only repeating the code."""
        self._evaluations += 1
        key, is_between = (self._epoch, self._passes, self._evaluations), not self._leading()
        if self.is_seeking and (result := self.task.trail.get(key)) is not None:
            return dict(result)
        result = evaluate(self._stream.at("evaluate", self.step, self._evaluations))
        if not self.is_seeking:
            self._position.metrics |= {f"val_{name}": value for name, value in result.items()}
            if is_between:
                self.task.trail.note(key, dict(result))
        return dict(result)

    # The loop over epochs.

    def next_epoch(self) -> int | None:
        """Returns the epoch that the script is to run, or None once the call has ended."""
        task, position = self.task, self._position
        self._leader = None
        if self._seeks_from_top:
            raise self._lost("came to the end of the epoch")
        if not self.is_seeking:
            is_plain = self._epoch >= 0 and not self._passes
            self._agree(leaves=False)
            self._end_step()
            position.enter_epoch(self._epoch + 1)
            task.variables.stand_in(self._loop.frame)
            self._checks.at_top(is_last=task.done)
            task.trail.forget_before(position.epoch - 1)
            if not (is_plain or task.done):  # A loop whose epochs are single steps should not pay for a trail.
                task.mark(position.epoch, 0)
            self._next_iteration()
        task.variables.stand_in(self._loop.frame)
        self._epoch, self._passes, self._evaluations = position.epoch, 0, 0
        if self._group is None:
            error = position.error if task.loaded else None
            self._close()
            if error:
                raise rebuild_error(error)
            return None
        if self.is_seeking and position.passes:
            self._seeks_from_top = True
            self._rewind(0)
        else:
            self._begin()
        return self._epoch

    def leave(self, error: BaseException | None) -> None:
        """Ends the call, when the script has left the loop by `break` or with an error. It does not raise `error`."""
        task, position = self.task, self._position
        if current.running is not self:
            return
        if self.is_seeking and self._group and not (self._has_failed or isinstance(error, FatalError)):
            lost = self._lost(f"raised {error!r}" if error else "left the loop")
            self._close(lost)
            raise lost from error
        task.variables.stand_in(self._loop.frame)
        if self._group and not self._has_failed:
            try:
                if not error:
                    self._agree(leaves=True)
            except BaseException as failure:
                self._close(failure)
                raise
            self._end_step()
            position.has_left = True
            if isinstance(error, Exception) and not isinstance(error, FatalError):
                task.caught, position.error = error, describe_error(error)
        self._close(error if self._group or self._has_failed else None)

    def fail(self, error: BaseException) -> None:
        """Ends the call with an error that the script cannot survive."""
        if current.running is self:
            self._close(error)

    def _agree(self, leaves: bool) -> None:
        """Ends an epoch that has had passes, or a pass that was left early, with an exchange that cannot hang."""
        if self._passes and (group := self.group) and any(its is not leaves for its in group.gather(lambda _: leaves)):
            raise out_of_step(f"{self._loop.line}: Only some workers have left the loop in epoch {self._epoch}")

    def _close(self, error: BaseException | None = None) -> None:
        try:
            if error:
                self._context.__exit__(type(error), error, error.__traceback__)
            else:
                self._context.close()
                self.task.arrive(self._has_moved)
        finally:
            current.set_running(None)
            self._job.is_repeating = False

    # Passes over loaders.

    def next_batch(self, reader: Pass, caller: FrameType) -> Any:
        """Returns a pass's next batch, or raises `StopIteration`."""
        if not reader.role:
            self._assign_role(reader, ForStatement(caller))
        if reader.has_ended:
            raise StopIteration
        if reader.statement:
            self._lead(reader, reader.statement)
        elif reader.number not in (0, self._position.iterators.get(reader.role)) and not self.is_seeking:
            raise FatalError(
                "The loop goes on with an iterator of a vf.DataLoader after it has begun another on the same loader. "
                "Make a second DataLoader for it."
            )
        data, probe = self.task.data, self._job.probe
        batch = data.read(reader.role, reader.loader, self.group)
        is_last = batch is None or data.consume(reader.role)
        reader.count += batch is not None
        if reader.statement:
            self._position.batch = reader.count
            self._position.is_exhausted = is_last or bool(probe and reader.count >= probe.steps)
        else:
            reader.has_ended = is_last
        if batch is None:
            self._end_pass(reader)
            raise StopIteration
        return batch

    def note_dropped(self, reader: Pass) -> None:
        """Is told when the script lets go of a leading pass, as it does at a `break`."""
        is_last = not self.is_seeking and (self._epoch, self._passes) == (self._position.epoch, reader.number)
        if is_last and reader.statement and reader.statement.is_running() and not reader.statement.is_unwinding():
            self.task.variables.stand_in(reader.statement.frame)
            self._end_pass(reader)

    def _leading(self) -> Pass | None:
        leader = self._leader and self._leader()
        return leader if leader and leader.statement and leader.statement.is_running() else None

    def _assign_role(self, reader: Pass, statement: ForStatement) -> None:
        position, leader, name = self._position, self._leading(), self._loaders.get(id(reader.loader))
        is_same = bool(leader and leader.statement and leader.statement.is_same_as(statement))
        if leader and is_same and statement.is_zipped(reader, reader.made):
            leader.followers += 1
            reader.role = f"{leader.role} with {leader.followers}"
            if leader.count == 1:
                self.task.data.restart(reader.role)
            return
        if (is_same or not leader) and not (obstacle := statement.obstacle(reader, reader.made)):
            if not position.is_exhausted:
                self._agree(leaves=False)
            self._passes += 1
            self._leader, reader.statement, reader.number = weakref.ref(reader), statement, self._passes
            reader.role = f"loop over {name}" if name else f"loop {self._passes}"
            if not self.is_seeking:
                position.enter_pass({} if name else reader.loader.fingerprint)
                self.task.data.restart(reader.role)
                with contextlib.suppress(TypeError):  # An iterable dataset need not know its length.
                    if not position.steps_per_epoch:
                        position.steps_per_epoch = len(reader.loader)
            return
        if is_same or not leader:
            self._obstacle = (
                f"{statement.line}: The batches come through {obstacle}, where a new worker cannot start midway. The "
                "result is the same, but resizes, checkpoints and the status wait for the end of that code. Write "
                "`for batch in loader`, with enumerate, zip or tqdm if you like, and `break` to end it early."
            )
        reader.role = f"iterator over {name}" if name else f"iterator at {statement.line}"
        reader.number = position.iterators[reader.role] = position.iterators.get(reader.role, 0) + 1
        self.task.data.restart(reader.role)

    def _lead(self, reader: Pass, statement: ForStatement) -> None:
        """Begins the iteration of a leading pass's next batch, or that of its end."""
        task, position = self.task, self._position
        task.variables.stand_in(statement.frame)
        if not self.is_seeking:
            self._end_step()
            self._checks.in_pass(reader.count)
            self._next_iteration()
        self._evaluations = 0
        if self.is_seeking:
            if self._group is None or (position.epoch, position.passes) != (self._epoch, reader.number):
                reader.has_ended, reader.statement = True, None
                self._rewind(reader.number)
                raise StopIteration
            if position.loader and (different := differences(reader.loader.fingerprint, position.loader)):
                raise data_mismatch(f"loaders at {statement.line}, which the loop makes, differ in: {different}")
            statement.skip(reader, reader.made, position.batch - reader.count)
            reader.count = position.batch
        self._begin()
        if position.is_exhausted:
            self._end_pass(reader)
            raise StopIteration

    def _end_pass(self, reader: Pass) -> None:
        if reader.statement:
            self.task.mark(self._epoch, reader.number)
            self._evaluations = 0
        reader.has_ended, reader.statement = True, None

    # Iterations.

    def _end_step(self) -> None:
        position = self._position
        position.step += self._backwards > 0
        self.task.recording.end_step(position.step)
        if self._loss is not None and self._job.worker:
            before, loss = position.metrics.get("loss", 0.0), float(self._loss)
            position.metrics["loss"] = loss
            if math.isfinite(before) and not math.isfinite(loss):
                position.non_finite_step = position.step
        self._backwards, self._loss = 0, None

    def _next_iteration(self) -> None:
        self._has_failed = True
        self._group = self._call.next_iteration()
        self._has_failed = self._has_moved = False
        self._job.is_repeating = bool(self.task.loaded)

    def _begin(self) -> None:
        if self.is_seeking:
            self._has_failed = True
            self.task.arrive(self._has_moved)
            self._checks.forget_pass()
            self._job.is_repeating = self._seeks_from_top = self._has_failed = False
            self._backwards, self._loss = 0, None
        position = self._position
        self._seed(position.passes, None if position.is_exhausted else position.batch)

    def _seed(self, passes: int, batch: int | None) -> None:
        randomness.seed_globals(self._stream.at("script", self._epoch, passes, str(batch)))

    def _rewind(self, passes: int) -> None:
        """Prepares for the code that follows so many passes of the epoch, which the group has run already."""
        self._has_moved = True
        self.task.rewind(self._epoch, passes)
        self._seed(passes, None if passes else 0)

    def _lost(self, outcome: str) -> Exception:
        position = self._position
        message = (
            f"{self._loop.line}: This worker was to go on in pass {position.passes} of epoch {position.epoch}, but "
            f"on the way there its script {outcome}."
        )
        if not self._seeks_from_top:
            return RuntimeError(f"{message} A new worker, which starts in that epoch, takes its place.")
        return FatalError(
            f"{message} It runs the epoch's earlier code with the present weights and with empty passes, so let that "
            "code decide by variables and by the results of vf.evaluate, and not by the weights or the clock."
        )
