"""The iterations of a `vf.epochs` call, and where the script is among them.

A `for` body can be neither rewound nor entered midway. So a worker that is given another position seeks it: the script
runs on, `vf.epochs` yields the position's epoch, and the passes before the position are empty. Once the script is
there, the state is loaded again, which undoes whatever that code has done.
"""

import contextlib
import math

from virtualflow.backends.torch.loop import current, randomness
from virtualflow.backends.torch.loop.checks import Checks
from virtualflow.backends.torch.loop.tally import Tally
from virtualflow.backends.torch.loop.task import LoopTask
from virtualflow.core import runtime
from virtualflow.core.errors import FatalError, out_of_step
from virtualflow.core.state.for_statement import ForStatement
from virtualflow.core.streams import Stream
from virtualflow.core.task import Group


class Iterations:
    """Opens the call, asks the core for each iteration, and brings the script to the position of any loaded state."""

    def __init__(self, task: LoopTask, loop: ForStatement) -> None:
        self._job = job = runtime.current()
        self.task, self._position, self._loop = task, task.position, loop
        self.checks = Checks(task, loop.line)
        self.stream = Stream((job.seed, job.calls))
        self.epoch, self.passes, self.evaluations = -1, 0, 0
        """These say where the script is. While it skips ahead, that is before the saved position."""
        self.granted: Group | None = None
        """The group that the core has given for the next iteration, or None if the call has ended."""
        self.backwards = 0
        self.tally = Tally()
        self._has_moved = self.seeks_from_top = self.has_failed = False
        self._context = contextlib.ExitStack()
        self._context.enter_context(randomness.kept())
        self._context.callback(task.data.close)
        self._call = self._context.enter_context(job.open(task, job.virtual_nodes or 1))

    @property
    def is_seeking(self) -> bool:
        return self._job.is_repeating

    @property
    def group(self) -> Group | None:
        """The group with which the script's code may exchange now."""
        return self.granted if self._job.worker and not self.is_seeking else None

    def agree(self, leaves: bool) -> None:
        """Ends an epoch that has had passes, or a pass that was left early, with an exchange that cannot hang."""
        if self.passes and (group := self.group) and any(its is not leaves for its in group.gather(lambda _: leaves)):
            raise out_of_step(f"{self._loop.line}: Only some workers have left the loop in epoch {self.epoch}")

    def close(self, error: BaseException | None = None) -> None:
        try:
            if error:
                self._context.__exit__(type(error), error, error.__traceback__)
            else:
                self._context.close()
                self.task.arrive(self._has_moved)
        finally:
            current.set_running(None)
            self._job.is_repeating = False

    def end_step(self) -> None:
        """Counts the iteration as a step if it has called `vf.backward`."""
        position = self._position
        position.step += self.backwards > 0
        self.task.recording.end_step(position.step)
        if self.tally.loss is not None and self._job.worker:
            before, loss = position.metrics.get("loss", 0.0), float(self.tally.loss)
            position.metrics["loss"] = loss
            if math.isfinite(before) and not math.isfinite(loss):
                position.non_finite_step = position.step
        self.backwards, self.tally = 0, Tally()

    def advance(self) -> None:
        """Ends the iteration. If the core loads a state before the next, the script is seeking from then on."""
        self.has_failed = True
        self.granted = self._call.next_iteration()
        self.has_failed = self._has_moved = False
        self._job.is_repeating = bool(self.task.loaded)

    def begin(self) -> None:
        """Begins the iteration at the position, to which the script has now come."""
        if self.is_seeking:
            self.has_failed = True
            self.task.arrive(self._has_moved)
            self.checks.forget_pass()
            self._job.is_repeating = self.seeks_from_top = self.has_failed = False
            self.backwards, self.tally = 0, Tally()
        position = self._position
        self._seed(position.passes, None if position.is_exhausted else position.batch)

    def _seed(self, passes: int, batch: int | None) -> None:
        randomness.seed_globals(self.stream.at("script", self.epoch, passes, str(batch)))

    def rewind(self, passes: int) -> None:
        """Prepares for the code that follows so many passes of the epoch, which the group has run already."""
        self._has_moved = True
        self.task.rewind(self.epoch, passes)
        self._seed(passes, None if passes else 0)

    def lost(self, outcome: str) -> Exception:
        """Returns the error for a script that has gone past the position which it was seeking."""
        position = self._position
        message = (
            f"{self._loop.line}: This worker was to go on in pass {position.passes} of epoch {position.epoch}, but "
            f"on the way there its script {outcome}."
        )
        if not self.seeks_from_top:
            return RuntimeError(f"{message} A new worker, which starts in that epoch, takes its place.")
        return FatalError(
            f"{message} It runs the epoch's earlier code with the present weights and with empty passes, so let that "
            "code decide by variables and by the results of vf.evaluate, and not by the weights or the clock."
        )
