"""The passes over loaders within a `vf.epochs` call: which of them leads, and the batches that each gets."""

import contextlib
import weakref
from collections.abc import Iterable
from types import FrameType
from typing import Any

from virtualflow.backends.torch.loop.iterations import Iterations
from virtualflow.backends.torch.loop.passes import Pass
from virtualflow.core import runtime
from virtualflow.core.errors import FatalError, data_mismatch
from virtualflow.core.protocol.fingerprint import differences
from virtualflow.core.state.for_statement import ForStatement


class Reading:
    """Gives each `Pass` a role and its batches, and begins an iteration at each batch of the one that leads."""

    def __init__(self, iterations: Iterations) -> None:
        self._job, self._iterations = runtime.current(), iterations
        self._task, self._position = iterations.task, iterations.task.position
        self._loaders = _labels(self._task.inventory.loaders.values())
        self._leader: weakref.ref[Pass] | None = None
        self.obstacle: str | None = None
        """A warning that says why the latest pass that could have led does not."""

    def forget_leader(self) -> None:
        self._leader = None

    def next_batch(self, reader: Pass, caller: FrameType) -> Any:
        """Returns a pass's next batch, or raises `StopIteration`."""
        if not reader.role:
            self._assign_role(reader, ForStatement(caller))
        if reader.has_ended:
            raise StopIteration
        if reader.statement:
            self._lead(reader, reader.statement)
        elif reader.number not in (0, self._position.iterators.get(reader.role)) and not self._iterations.is_seeking:
            raise FatalError(
                "The loop goes on with an iterator of a vf.DataLoader after it has begun another on the same loader. "
                "Make a second DataLoader for it."
            )
        data, probe = self._task.data, self._job.probe
        batch = data.read(reader.role, reader.loader, self._iterations.group)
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
        iterations, place = self._iterations, (self._position.epoch, reader.number)
        is_last = not iterations.is_seeking and (iterations.epoch, iterations.passes) == place
        if is_last and reader.statement and reader.statement.is_running() and not reader.statement.is_unwinding():
            self._task.variables.stand_in(reader.statement.frame)
            self._end_pass(reader)

    def leading(self) -> Pass | None:
        leader = self._leader and self._leader()
        return leader if leader and leader.statement and leader.statement.is_running() else None

    def _assign_role(self, reader: Pass, statement: ForStatement) -> None:
        iterations = self._iterations
        position, leader, name = self._position, self.leading(), self._loaders.get(id(reader.loader))
        is_same = bool(leader and leader.statement and leader.statement.is_same_as(statement))
        if leader and is_same and statement.is_zipped(reader, reader.made):
            leader.zipped += 1
            reader.role = f"{leader.role} with {leader.zipped}"
            if leader.count == 1:
                self._task.data.restart(reader.role)
            return
        if (is_same or not leader) and not (obstacle := statement.obstacle(reader, reader.made)):
            if not position.is_exhausted:
                iterations.agree(leaves=False)
            iterations.passes += 1
            self._leader, reader.statement, reader.number = weakref.ref(reader), statement, iterations.passes
            reader.role = f"loop over {name}" if name else f"loop {iterations.passes}"
            if not iterations.is_seeking:
                position.enter_pass({} if name else reader.loader.fingerprint)
                self._task.data.restart(reader.role)
                with contextlib.suppress(TypeError):  # An iterable dataset need not know its length.
                    if not position.steps_per_epoch:
                        position.steps_per_epoch = len(reader.loader)
            return
        if is_same or not leader:
            self.obstacle = (
                f"{statement.line}: The batches come through {obstacle}, where a new worker cannot start midway. The "
                "result is the same, but resizes, checkpoints and the status wait for the end of that code. Write "
                "`for batch in loader`, with enumerate, zip or tqdm if you like, and `break` to end it early."
            )
        if not name:
            kind, labels = f"new {_kind_of(reader.loader)}", position.statements
            name = labels.setdefault(statement.line, _next_label(kind, labels.values()))
        reader.role = f"iterator over {name}"
        reader.number = position.iterators[reader.role] = position.iterators.get(reader.role, 0) + 1
        self._task.data.restart(reader.role)

    def _lead(self, reader: Pass, statement: ForStatement) -> None:
        """Begins the iteration of a leading pass's next batch, or that of its end."""
        iterations = self._iterations
        task, position = self._task, self._position
        task.variables.stand_in(statement.frame)
        if not iterations.is_seeking:
            iterations.end_step()
            iterations.checks.in_pass(reader.count)
            iterations.advance()
        iterations.evaluations = 0
        if iterations.is_seeking:
            if iterations.granted is None or (position.epoch, position.passes) != (iterations.epoch, reader.number):
                reader.has_ended, reader.statement = True, None
                iterations.rewind(reader.number)
                raise StopIteration
            if position.loader and (different := differences(reader.loader.fingerprint, position.loader)):
                raise data_mismatch(f"loaders at {statement.line}, which the loop makes, differ in: {different}")
            statement.skip(reader, reader.made, position.batch - reader.count)
            reader.count = position.batch
        iterations.begin()
        if position.is_exhausted:
            self._end_pass(reader)
            raise StopIteration

    def _end_pass(self, reader: Pass) -> None:
        if reader.statement:
            self._task.mark(self._iterations.epoch, reader.number)
            self._iterations.evaluations = 0
        reader.has_ended, reader.statement = True, None


def _labels(loaders: Iterable[Any]) -> dict[int, str]:
    """Labels the loaders by their ids. The shuffle follows from the label, so it holds no name or line number."""
    labels: dict[int, str] = {}
    ours = (each for each in loaders if hasattr(each, "serial_number"))
    for loader in sorted(ours, key=lambda each: each.serial_number):
        labels[id(loader)] = _next_label(_kind_of(loader), labels.values())
    return labels


def _kind_of(loader: Any) -> str:
    return f"loader of {loader.fingerprint['examples']} examples"


def _next_label(kind: str, taken: Iterable[str]) -> str:
    return f"{kind}, number {sum(each.startswith(kind) for each in taken)}"
