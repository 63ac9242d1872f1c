"""The parts of one `vf.backward`: running a node, making its contribution, adding those up, and depositing the total.

with Step(function, batch, scaler, ...) as step:

    def compute(node):
        if not batch.rows_of(node):
            return step.nothing()
        part = batch.part(node)
        with step.node(node):
            return step.contribution(function(part), weight=batch.rows_of(node) / batch.rows)

    total = step.sum(compute)
loss = step.deposit(total)
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager, suppress
from types import TracebackType
from typing import Any, Self

import numpy as np
import torch

from virtualflow.backends.torch.data.batch import Batch
from virtualflow.backends.torch.step.buffers import Buffers
from virtualflow.backends.torch.step.contributions import SPARSE, Contribution, Contributions, Sum
from virtualflow.backends.torch.step.gradients import Gradient, Gradients
from virtualflow.backends.torch.step.model import Model
from virtualflow.backends.torch.step.nodes import NodeContext, refusal
from virtualflow.backends.torch.step.plan import Plan
from virtualflow.core.errors import data_mismatch
from virtualflow.core.executor import current_listener
from virtualflow.core.streams import Stream
from virtualflow.core.task import Group, Overlap, Summands

_METRICS = (
    " For a metric such as accuracy, copy its mean over the rows into a buffer of the model, which holds the whole "
    "batch's mean after vf.backward, or use vf.evaluate."
)


class Step:
    """One call of `vf.backward` on one worker. Only one node runs at a time."""

    def __init__(
        self,
        function: Callable[[Any], torch.Tensor],
        batch: Batch,
        scaler: torch.amp.GradScaler | None,
        group: Group,
        stream: Stream,
        model: Model,
        notes: MutableMapping[str, Any],
    ) -> None:
        """`notes` is the part of the call's state that keeps the plans."""
        parameters, modules = model.parameters, model.modules
        self.function, self.batch, self.group, self.modules = function, batch, group, modules
        self._gradients = Gradients(parameters)
        self.device, self.dtype = self._gradients.device, self._gradients.dtype
        # This also gives the scaler its scale on a worker whose nodes are all empty.
        self.scale = scaler.scale(torch.ones((), device=self.device)) if scaler and scaler.is_enabled() else None
        """The factor by which the gradients are scaled, if any."""
        self.weight: float | torch.Tensor = 1.0
        """The weight of the latest contribution."""
        self.name: str = getattr(function, "__qualname__", type(function).__name__)
        """The function's name, under which `notes` keep what is known of it."""
        self._notes, self._key = notes, f"plan of {self.name}"
        self._is_new = self._key not in notes
        self._plan = Plan.guess(parameters, modules) if self._is_new else Plan.from_tree(notes[self._key])
        self._buffers = Buffers(modules, self._plan.large_buffers)
        self._effects = model.side_effects_of(function)
        self.context = NodeContext(stream, self._effects.begin(function))
        self._running: tuple[float, bool] | None = None
        """Within `node`, the node's share of the rows, and whether it is the first."""

    def __enter__(self) -> Self:
        self.context.__enter__()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self.context.__exit__(kind, error, trace)

    @contextmanager
    def node(self, node: int, whole: bool = False) -> Iterator[None]:
        """Surrounds a run of the function for a node, which has all the batch's rows if `whole`.

        The run gets the node's random numbers, and the buffers as they were before the step. It may be repeated.
        """
        rows_of = self.batch.rows_of
        is_first = whole or not any(map(rows_of, range(node)))
        self._running = 1.0 if whole else rows_of(node) / self.batch.rows, is_first
        try:
            self.context.seed(node, self.batch.is_side_by_side)
            yield
        finally:
            if self._running:  # No contribution has put the buffers back.
                self._running = None
                self._buffers.restore()

    def contribution(
        self,
        loss: torch.Tensor,
        weight: float | torch.Tensor = 1.0,
        numbers: Sequence[float | torch.Tensor] = (),
        value: torch.Tensor | None = None,
        gradients: list[Gradient] | None = None,
    ) -> Summands:
        """Runs the backward pass of `weight * loss`, and returns what the node adds to `sum`. It ends a `node`.

        The node adds `weight * loss` to the total's loss, or else `value`. If that pass has been run already,
        `gradients` gives its result.
        """
        self.check(loss)
        loss = self._weighted(loss, weight)
        self.weight, made = weight, Contribution(self._form)
        if gradients is None and loss.requires_grad:
            listener = current_listener()
            gradients = self._gradients.of(self._scaled(loss), *(made.buckets(loss, listener) if listener else ()))
        gradients = gradients or [None] * len(self._gradients.trainable)
        assert self._running, "A contribution is made within `node`."
        running, self._running = self._running, None
        buffers = self._buffers.take(*running)
        return made.finish(self._head([loss if value is None else value, *numbers]), buffers, gradients)

    def gradients(self, loss: torch.Tensor, weight: float) -> list[Gradient] | None:
        """Runs a backward pass during which other nodes may run, and returns the gradients for `contribution`."""
        return self._gradients.apart(self._scaled(self._weighted(loss, weight))) if loss.requires_grad else None

    def check(self, loss: torch.Tensor) -> None:
        """Raises an error if what the function has returned is no loss, or if it has done more than compute that."""
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1 or not loss.is_floating_point():
            found = f"{loss.dtype} of shape {list(loss.shape)}" if torch.is_tensor(loss) else type(loss).__name__
            advice = _METRICS if isinstance(loss, tuple | list | Mapping) else ""
            raise refusal(
                f"The function of vf.backward must return the loss as a tensor of one float, not {found}.{advice}"
            )
        self._gradients.refuse_changes(in_place_too=self._is_new)
        if self._is_new:
            self._gradients.refuse_strangers(loss)

    def nothing(self) -> Summands:
        """Returns the contribution of a node that has no rows."""
        return self._form.nothing()

    def sum(self, compute: Callable[[int], Summands], numbers: int = 0, words: Sequence[int] = ()) -> Sum:
        """Adds up `compute(node)`, a `contribution` with so many numbers or `nothing`, over all nodes.

        It changes nothing that the script sees, and may call `compute` for any node, more than once.
        """
        ran: set[int] = set()

        def noting(node: int) -> Summands:
            ran.add(node)
            try:
                summands = compute(node)
            except RuntimeError:
                self._gradients.refuse_changes()  # Autograd objects to a changed parameter in its own words.
                raise
            if node not in self.group.nodes[:-1]:
                self._gradients.refuse_changes()
            return summands

        while True:
            ran.clear()
            form = self._form = Contributions(self._plan, self._gradients, self._buffers, numbers)
            result = self.group.sum(
                noting, [self.batch.agreement, *words], Overlap(form.packing.buckets, in_place=True)
            )
            if any(said[0] != self.batch.agreement for said in result.words):
                raise data_mismatch("batches differ")
            total = form.read(result.sums, is_own=len(ran) == self.batch.virtual_nodes)
            if not self._widen(total):
                return total._replace(words=[said[1:] for said in result.words])

    def read(self, summands: Summands) -> tuple[torch.Tensor, list[tuple[str, torch.Tensor]]]:
        """Returns the loss and the named gradients in a contribution to the latest `sum`, or in its total."""
        total = self._form.read(summands)
        return total.loss, self.named_gradients(total)

    def named_gradients(self, total: Sum) -> list[tuple[str, torch.Tensor]]:
        pairs = zip(self._gradients.names, total.gradients, strict=True)
        return [(name, gradient) for name, gradient in pairs if gradient is not None]

    def refuse_side_effects(self) -> None:
        """Raises an error if the function has changed the script's objects in a way that depends on the mapping."""

        def run_again() -> None:
            if self.batch.rows_of(0) >= 2:  # Batch norm refuses a single row.
                # A function may need the whole batch. Any other error comes again below.
                with suppress(Exception), self.node(0, whole=True):
                    self.function(self.batch.part(0))
                    return
            with self.node(0, whole=True):
                self.function(self.batch.whole())

        self._effects.settle(run_again)

    def deposit(self, total: Sum, factor: float | torch.Tensor | None = None) -> torch.Tensor:
        """Sets the buffers, adds the gradients times `factor` to `.grad`, and returns the loss times `factor`."""
        if not any(total.kinds):
            raise refusal(
                "The loss depends on no trainable parameter in the state of vf.epochs. List the model in `state`, and "
                "compute the loss without torch.no_grad() or detach()."
            )
        if self._is_new:
            unused = [name for name, kind in zip(self._gradients.names, total.kinds, strict=True) if not kind]
            self._plan = dataclasses.replace(self._plan, unused=frozenset(unused))
        self._notes[self._key] = self._plan.to_tree()
        if factor is not None:
            for gradient in (each for each in total.gradients if each is not None):
                gradient.mul_(factor)
        self._buffers.deposit(total.buffers, total.nodes)
        self._gradients.deposit(total.gradients)
        # A loss that shared its vector's memory would keep that alive for as long as the script keeps the loss.
        return total.loss.clone() if factor is None else total.loss * factor

    def _weighted(self, loss: torch.Tensor, weight: float | torch.Tensor) -> torch.Tensor:
        if loss.dim() or loss.dtype is not self.dtype or loss.device != self.device:
            loss = loss.reshape(()).to(self.device, self.dtype)
        return loss if isinstance(weight, float) and weight == 1 else loss * weight

    def _scaled(self, loss: torch.Tensor) -> torch.Tensor:
        return loss if self.scale is None else loss * self.scale

    def _head(self, numbers: list[float | torch.Tensor]) -> torch.Tensor:
        if self.device.type != "cpu":  # Reading a number there, or copying a list there, would make the host wait.
            return torch.cat([self._number(each) for each in numbers])
        plain = [each.item() if isinstance(each, torch.Tensor) else each for each in numbers]
        return torch.from_numpy(np.array(plain, np.float64 if self.dtype is torch.float64 else np.float32))

    def _number(self, number: float | torch.Tensor) -> torch.Tensor:
        if isinstance(number, torch.Tensor):
            return number.detach().to(self.device, self.dtype).reshape(1)
        return torch.full((1,), number, dtype=self.dtype, device=self.device)

    def _widen(self, total: Sum) -> bool:
        """Makes room in the plan for what the nodes had to leave out. Returns whether there was any such thing."""
        plan, kinds = self._plan, list(zip(self._gradients.names, total.kinds, strict=True))
        changed = zip(self._buffers.watched, total.changed, strict=True)
        self._plan = Plan(
            plan.unused and plan.unused - {name for name, kind in kinds if kind},
            plan.sparse | {name for name, kind in kinds if kind & SPARSE},
            plan.large_buffers | {name for name, is_changed in changed if is_changed},
        )
        if self._plan.large_buffers != plan.large_buffers:
            self._buffers = Buffers(self.modules, self._plan.large_buffers)
        return self._plan != plan
