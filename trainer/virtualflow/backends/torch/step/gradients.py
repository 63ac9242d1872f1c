"""A node's backward pass, which leaves `.grad` alone, and adding the whole batch's gradient to `.grad`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from operator import is_
from typing import TypeAlias

import torch

from virtualflow.backends.torch.internals.autograd import HooksSuspended, count_hooks, graph_of, marks
from virtualflow.backends.torch.step.nodes import refusal
from virtualflow.backends.torch.step.packing import carrier
from virtualflow.core.summands import RepeatedRows, Rows

Gradient: TypeAlias = torch.Tensor | None

_NOTHING = nullcontext()


class Gradients:
    """The parameters of a call's state during one step. Lists of gradients have the order of `trainable`."""

    def __init__(self, parameters: Mapping[str, torch.Tensor]) -> None:
        self._parameters = parameters
        self.names = [name for name, each in parameters.items() if each.requires_grad]
        self.trainable = [parameters[name] for name in self.names]
        if not self.trainable:
            raise refusal("No parameter in the state of vf.epochs requires a gradient. List the model in `state`.")
        self.device = self.trainable[0].device
        self.dtype = torch.float64 if any(each.dtype is torch.float64 for each in self.trainable) else torch.float32
        """The type in which losses are added up."""
        self._before = [each.grad for each in self.trainable]
        self._held = [each for each in self._before if each is not None and not each.is_sparse]
        self._marks = marks([*parameters.values(), *self._held])
        self._without_hooks = HooksSuspended(self.trainable)  # They are for the whole batch's gradient.

    def refuse_changes(self, in_place_too: bool = True) -> None:
        """Raises an error if the function has changed a parameter or its `.grad`.

        A write in place stays visible, so it need not be looked for after every node.
        """
        if not in_place_too and all(map(is_, [each.grad for each in self.trainable], self._before)):
            return
        now = marks([*self._parameters.values(), *self._held])
        if now == self._marks and all(map(is_, [each.grad for each in self.trainable], self._before)):
            return
        for name, before, after in zip(self._parameters, self._marks, now, strict=False):
            if before != after:
                raise refusal(
                    f"The function changes the parameter {name}, as an optimizer or an embedding's max_norm does. It "
                    "runs once for each virtual node, so make that change in the loop's body instead."
                )
        raise refusal(
            "The function changes a .grad, as backward() and zero_grad() do. It runs once for each virtual node, and "
            "must only return the loss. Call zero_grad() before vf.backward, which runs the backward pass."
        )

    def refuse_strangers(self, loss: torch.Tensor) -> None:
        """Raises an error if the loss depends on a parameter that is not in the state."""
        known = set(map(id, self.trainable))
        for leaf in graph_of(loss).leaves:
            if isinstance(leaf, torch.nn.Parameter) and id(leaf) not in known:
                raise refusal(
                    f"The function trains a parameter of shape {list(leaf.shape)} that is not in the state of "
                    "vf.epochs. List its module in `state`, or freeze it with requires_grad_(False)."
                )

    def of(
        self, loss: torch.Tensor, groups: Sequence[Sequence[int]] = (), on_ready: Callable[[int], None] | None = None
    ) -> list[Gradient]:
        """Runs a backward pass, and returns the gradients.

        `on_ready` gets the number of each of the `groups` of parameters, as soon as their `.grad` has the gradients.
        """
        # Unlike `torch.autograd.grad`, this works with reentrant checkpoints, and gives each gradient its own memory.
        for parameter, before in zip(self.trainable, self._before, strict=True):
            if before is not None:
                parameter.grad = None
        try:
            announcing = self._announcing(groups, on_ready) if on_ready else _NOTHING
            with self._without_hooks, self._without_autocast(), announcing:
                torch.autograd.backward(loss)
            return [each.grad for each in self.trainable]
        finally:
            for parameter, before in zip(self.trainable, self._before, strict=True):
                parameter.grad = before

    def apart(self, loss: torch.Tensor) -> list[Gradient]:
        """Like `of`, but without `.grad`, so that other nodes can run in the middle of it."""
        with self._without_hooks, self._without_autocast():
            return list(torch.autograd.grad(loss, self.trainable, allow_unused=True))

    def deposit(self, gradients: Sequence[Gradient]) -> None:
        """Adds gradients to `.grad`, and runs the parameters' hooks. A `.grad` that is None takes over the memory."""
        through_autograd: dict[torch.Tensor, torch.Tensor] = {}
        for parameter, gradient in zip(self.trainable, gradients, strict=True):
            if gradient is None:
                continue
            dtype = getattr(parameter, "grad_dtype", None) or parameter.dtype
            gradient = gradient if gradient.dtype is dtype else gradient.to(dtype)
            if parameter.grad is None and not count_hooks(parameter):
                parameter.grad = gradient
            else:
                through_autograd[parameter] = gradient
        if through_autograd:
            torch.autograd.backward(list(through_autograd), list(through_autograd.values()))

    def _without_autocast(self) -> AbstractContextManager[object]:
        kind = self.device.type
        return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else _NOTHING

    @contextmanager
    def _announcing(self, groups: Sequence[Sequence[int]], on_ready: Callable[[int], None]) -> Iterator[None]:
        missing = [len(group) for group in groups]

        def note(number: int, parameter: torch.Tensor) -> None:
            missing[number] -= 1
            if not missing[number]:
                on_ready(number)

        handles = [
            self.trainable[index].register_post_accumulate_grad_hook(partial(note, number))
            for number, group in enumerate(groups)
            for index in group
        ]
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()


def as_rows(gradient: Gradient, table: torch.Tensor) -> Rows:
    """Returns a table's gradient as a list of rows. A dense one, which a tied table may get, has them all."""
    dtype = carrier(table.dtype)
    kind = Rows if table.is_cpu else RepeatedRows
    if gradient is None:
        return kind(table.new_empty(0, dtype=torch.int64), table.new_empty(0, *table.shape[1:], dtype=dtype))
    if not gradient.is_sparse:
        return kind(torch.arange(len(table), device=table.device), gradient.to(dtype).contiguous())
    if gradient.sparse_dim() != 1:
        gradient = gradient.to_dense().to_sparse(1)
    gradient = gradient.to(dtype).coalesce()
    return kind(gradient.indices()[0], gradient.values().contiguous())


def from_rows(rows: Rows, table: torch.Tensor, is_dense: bool) -> torch.Tensor:
    """Undoes `as_rows`."""
    indexes, values = (each.to(table.device) for each in rows)
    gradient = torch.sparse_coo_tensor(indexes[None], values, table.shape, check_invariants=False).coalesce()
    return gradient.to_dense() if is_dense else gradient
