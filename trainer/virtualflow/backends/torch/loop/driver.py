"""Runs the epochs of one `vf.epochs` call, and serves the `vf` functions that the loop's body calls."""

from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from virtualflow.backends.torch import gpu_setup
from virtualflow.backends.torch.internals import compiler
from virtualflow.backends.torch.loop import current
from virtualflow.backends.torch.loop.caught_errors import SharedWork
from virtualflow.backends.torch.loop.iterations import Iterations
from virtualflow.backends.torch.loop.passes import Pass
from virtualflow.backends.torch.loop.reading import Reading
from virtualflow.backends.torch.loop.recording import Recording
from virtualflow.backends.torch.loop.tally import Tally
from virtualflow.backends.torch.loop.task import LoopTask
from virtualflow.backends.torch.step.model import Model
from virtualflow.core import runtime
from virtualflow.core.codec import Tree
from virtualflow.core.errors import FatalError
from virtualflow.core.state.callback_errors import describe_error, rebuild_error
from virtualflow.core.state.for_statement import ForStatement
from virtualflow.core.streams import Stream
from virtualflow.core.task import Group

_LONG_ITERATION = 10
"""After so many batches in one iteration, the job's owner is told what keeps them there."""


class Driver:
    """Implements `current.Training` for one `vf.epochs` call."""

    def __init__(self, epochs: int, state: Sequence[Any], loop: ForStatement) -> None:
        self._job, self._loop = runtime.current(), loop
        self.task = task = LoopTask(epochs, state, loop)
        self.model = Model(task.inventory.parameters, task.inventory.modules)
        self._position = task.position
        compiler.fix_compilation()
        gpu_setup.follow(list(self.model.parameters.values()))
        self._iterations = Iterations(task, loop)
        self._reading = Reading(self._iterations)
        self.shared_work = SharedWork(loop.line)
        current.set_running(self)

    # What `vf.backward`, `vf.evaluate` and the loaders use.

    @property
    def is_seeking(self) -> bool:
        return self._iterations.is_seeking

    @property
    def group(self) -> Group | None:
        return self._iterations.group

    @property
    def recording(self) -> Recording | None:
        return self.task.recording if self._iterations.group else None

    @property
    def step(self) -> int:
        return self._position.step

    @property
    def notes(self) -> dict[str, Tree]:
        return self._position.notes

    def expect_steps(self, most: int) -> None:
        self.task.most_steps = most

    def next_stream(self) -> Stream:
        iterations = self._iterations
        iterations.backwards += 1
        return iterations.stream.at("step", self.step, iterations.backwards - 1)

    @property
    def tally(self) -> Tally:
        return self._iterations.tally

    def report(self, rows: int) -> None:
        iterations, reading = self._iterations, self._reading
        self._position.examples += rows if iterations.tally.has_new_rows else 0
        if iterations.backwards >= _LONG_ITERATION and reading.obstacle and self._job.worker and not reading.leading():
            self._job.warn("LongIterations", reading.obstacle)
            reading.obstacle = None

    def evaluation(self, evaluate: Callable[[Stream], dict[str, Any]]) -> dict[str, Any]:
        """Returns `evaluate(stream)`, or what that gave the group if this worker is only repeating the code."""
        iterations = self._iterations
        iterations.evaluations += 1
        key, is_between = (iterations.epoch, iterations.passes, iterations.evaluations), not self._reading.leading()
        if iterations.is_seeking and (result := self.task.trail.get(key)) is not None:
            return dict(result)
        with self.shared_work:
            result = evaluate(iterations.stream.at("evaluate", self.step, iterations.evaluations))
        if not iterations.is_seeking:
            self._position.metrics |= {f"val_{name}": value for name, value in result.items()}
            if is_between:
                self.task.trail.note(key, dict(result))
        return dict(result)

    def next_batch(self, reader: Pass, caller: FrameType) -> Any:
        with self.shared_work:
            return self._reading.next_batch(reader, caller)

    def note_dropped(self, reader: Pass) -> None:
        self._reading.note_dropped(reader)

    # The loop over epochs.

    def next_epoch(self) -> int | None:
        """Returns the epoch that the script is to run, or None once the call has ended."""
        iterations = self._iterations
        task, position = self.task, self._position
        self.shared_work.refuse_if_caught()
        self._reading.forget_leader()
        if iterations.seeks_from_top:
            raise iterations.lost("came to the end of the epoch")
        if not iterations.is_seeking:
            is_plain = iterations.epoch >= 0 and not iterations.passes
            iterations.agree(leaves=False)
            iterations.end_step()
            position.enter_epoch(iterations.epoch + 1)
            task.variables.stand_in(self._loop.frame)
            iterations.checks.at_top(is_last=task.done)
            task.trail.forget_before(position.epoch - 1)
            if not (is_plain or task.done):  # A loop whose epochs are single steps should not pay for a trail.
                task.mark(position.epoch, 0)
            iterations.advance()
        task.variables.stand_in(self._loop.frame)
        iterations.epoch, iterations.passes, iterations.evaluations = position.epoch, 0, 0
        if iterations.granted is None:
            error = position.error if task.loaded else None
            iterations.close()
            if error:
                raise rebuild_error(error)
            return None
        if iterations.is_seeking and position.passes:
            iterations.seeks_from_top = True
            iterations.rewind(0)
        else:
            iterations.begin()
        return iterations.epoch

    def leave(self, error: BaseException | None) -> None:
        """Ends the call, when the script has left the loop by `break` or with an error. It does not raise `error`."""
        iterations = self._iterations
        task, position = self.task, self._position
        if current.running is not self:
            return
        is_under_way = iterations.granted and not iterations.has_failed
        if is_under_way and iterations.is_seeking and not isinstance(error, FatalError):
            lost = iterations.lost(f"raised {error!r}" if error else "left the loop")
            iterations.close(lost)
            raise lost from error
        task.variables.stand_in(self._loop.frame)
        if is_under_way:
            try:
                if not error:
                    self.shared_work.refuse_if_caught()
                    iterations.agree(leaves=True)
            except BaseException as failure:
                iterations.close(failure)
                raise
            iterations.end_step()
            position.has_left = True
            if isinstance(error, Exception) and not isinstance(error, FatalError):
                task.caught, position.error = error, describe_error(error)
        iterations.close(error if iterations.granted or iterations.has_failed else None)

    def fail(self, error: BaseException) -> None:
        """Ends the call with an error that the script cannot survive."""
        if current.running is self:
            self._iterations.close(error)
