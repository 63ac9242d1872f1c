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
import functools
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from types import TracebackType
from typing import Any, NamedTuple, Self

import torch

from virtualflow.backends.torch.data.batch import Batch
from virtualflow.backends.torch.internals.autograd import graph_of
from virtualflow.backends.torch.step.buffers import Buffers
from virtualflow.backends.torch.step.gradients import Gradient, Gradients, as_rows, from_rows
from virtualflow.backends.torch.step.nodes import NodeContext, refusal
from virtualflow.backends.torch.step.packing import packing_of, slot_like, vector_slot
from virtualflow.backends.torch.step.plan import Plan
from virtualflow.core.executor import current_listener
from virtualflow.core.streams import Stream
from virtualflow.core.task import Group, Overlap, Summands

_NONE, _DENSE, _SPARSE = range(3)


class Sum(NamedTuple):
    """The total of all nodes' contributions."""

    loss: torch.Tensor
    numbers: torch.Tensor
    """The sums of the `numbers` that the nodes gave to `contribution`, as a vector."""
    gradients: list[Gradient]
    buffers: list[torch.Tensor]
    nodes: torch.Tensor
    """How many nodes have contributed."""
    vectors: Summands
    """The total as the group returned it."""
    words: list[list[int]]


class Step:
    """One call of `vf.backward` on one worker. Nodes run one after another, on the caller's thread."""

    def __init__(
        self,
        function: Callable[[Any], torch.Tensor],
        batch: Batch,
        scaler: torch.amp.GradScaler | None,
        group: Group,
        stream: Stream,
        parameters: Mapping[str, torch.Tensor],
        modules: Mapping[str, torch.nn.Module],
        notes: MutableMapping[str, Any],
    ) -> None:
        """`parameters` and `modules` are those of the call's state, and `notes` is the part that keeps the plans."""
        self.function, self.batch, self.group, self.modules = function, batch, group, modules
        self._gradients = Gradients(parameters)
        if not (trainable := self._gradients.trainable):
            raise refusal("No parameter in the state of vf.epochs requires a gradient. List the model in `state`.")
        self.device = trainable[0].device
        self.dtype = torch.float64 if any(each.dtype is torch.float64 for each in trainable) else torch.float32
        """The type of the loss and the numbers in a total."""
        # This also gives the scaler its scale on a worker whose nodes are all empty.
        self._scale = scaler.scale(torch.ones((), device=self.device)) if scaler and scaler.is_enabled() else None
        self._notes, self._key = notes, f"plan of {getattr(function, '__qualname__', type(function).__name__)}"
        is_known = self._key in notes
        self._plan = Plan.from_tree(notes[self._key]) if is_known else Plan.guess(parameters, modules)
        self._buffers = Buffers(modules, self._plan.large_buffers)
        self._context = NodeContext(stream)
        self._running: tuple[int, float, bool] | None = None

    def __enter__(self) -> Self:
        self._context.__enter__()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self._context.__exit__(kind, error, trace)

    @contextmanager
    def node(self, node: int, whole: bool = False) -> Iterator[None]:
        """Surrounds a run of the function for a node, which has all the batch's rows if `whole`.

        The run gets the node's random numbers, and the buffers as they were before the step. It may be repeated.
        """
        is_first = whole or not any(map(self.batch.rows_of, range(node)))
        self._running = node, 1.0 if whole else self.batch.rows_of(node) / self.batch.rows, is_first
        self._context.seed(node)
        try:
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
    ) -> Summands:
        """Runs the backward pass of `weight * loss`, and returns what the node adds to `sum`. It ends a `node`.

        The node adds `weight * loss` to the total's loss, or else `value`.
        """
        assert self._running, "A contribution is made within `node`."
        node, share, is_first = self._running
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1 or not loss.is_floating_point():
            found = (
                f"a {loss.dtype} tensor of shape {list(loss.shape)}" if torch.is_tensor(loss) else type(loss).__name__
            )
            raise refusal(f"The function of vf.backward must return the loss as a tensor of one float, not {found}.")
        self._gradients.refuse_changes()
        loss = (loss.reshape(()) if loss.dim() else loss).to(self.device, self.dtype) * weight
        vectors: dict[int, torch.Tensor] = {}
        storages: set[int] = set()
        gradients: list[Gradient] = [None] * len(self._gradients.trainable)
        if loss.requires_grad:
            scaled = loss if self._scale is None else loss * self._scale
            gradients = self._gradients.of(scaled, *self._early_buckets(loss, vectors, storages))
        self._running = None
        buffers = self._buffers.take(share, is_first)
        kinds = bytes([_NONE if each is None else _SPARSE if each.is_sparse else _DENSE for each in gradients])
        self._seen[node] = kinds
        head = (loss if value is None else value).detach().to(self.device, self.dtype).reshape(1)
        if numbers:
            extra = [torch.as_tensor(each).detach().to(self.device, self.dtype).reshape(1) for each in numbers]
            head = torch.cat([head, *extra])
        flags = _flags(kinds, bytes(self._buffers.changed), self.device)
        return self._summands([flags, head, *buffers], gradients, vectors, storages)

    def nothing(self) -> Summands:
        """Returns the contribution of a node that has no rows."""
        return self._summands([None] * self._first_gradient, [None] * len(self._gradients.trainable), {}, set())

    def sum(self, compute: Callable[[int], Summands], numbers: int = 0, words: Sequence[int] = ()) -> Sum:
        """Adds up `compute(node)`, a `contribution` with so many numbers or `nothing`, over all nodes.

        It changes nothing that the script sees, and may call `compute` for any node, more than once.
        """
        names = self._gradients.names
        while True:
            self._lay_out(numbers)
            ran: set[int] = set()

            def noting(node: int, ran: set[int] = ran) -> Summands:
                ran.add(node)
                return compute(node)

            total = self.group.sum(noting, words, Overlap(self._packing.buckets, in_place=True))
            flags, head, *tensors = self._packing.unpack(total.sums)
            kinds, changed = self._read(flags, len(ran) == self.batch.virtual_nodes)
            if not self._widen(kinds, changed):
                break
        if self._key not in self._notes or self._plan.to_tree() != self._notes[self._key]:
            unused = frozenset(name for name, kind in zip(names, kinds, strict=True) if not kind)
            plan = self._plan if self._key in self._notes else dataclasses.replace(self._plan, unused=unused)
            self._notes[self._key] = plan.to_tree()
        count = self._first_gradient - 2
        gradients: list[Gradient] = [None] * len(names)
        for index, tensor in zip(self._dense, tensors[count:], strict=True):
            gradients[index] = tensor if kinds[index] else None
        for index, rows in zip(self._sparse, total.sums[len(self._packing.members) :], strict=True):
            if kinds[index]:
                gradients[index] = from_rows(rows, self._gradients.trainable[index], bool(kinds[index] & _DENSE))
        return Sum(head[0], head[1:], gradients, tensors[:count], flags[-1], total.sums, total.words)

    def deposit(self, total: Sum, factor: float | torch.Tensor | None = None) -> torch.Tensor:
        """Sets the buffers, adds the gradients times `factor` to `.grad`, and returns the loss times `factor`."""
        gradients = [each for each in total.gradients if each is not None]
        if not gradients:
            raise refusal(
                "The loss depends on no trainable parameter in the state of vf.epochs. List the model in `state`, and "
                "compute the loss without torch.no_grad() or detach()."
            )
        if factor is not None:
            for gradient in gradients:
                gradient.mul_(factor)
        self._buffers.deposit(total.buffers, total.nodes)
        self._gradients.deposit(total.gradients)
        # A loss that shared its vector's memory would keep that alive for as long as the script keeps the loss.
        return total.loss.clone() if factor is None else total.loss * factor

    def _lay_out(self, numbers: int) -> None:
        plan, names, trainable = self._plan, self._gradients.names, self._gradients.trainable
        used = [index for index, name in enumerate(names) if name not in plan.unused]
        self._dense = [index for index in used if names[index] not in plan.sparse]
        self._sparse = [index for index in used if names[index] in plan.sparse]
        slots = [
            vector_slot(2 * len(names) + len(self._buffers.watched) + 1, torch.float32, self.device),
            vector_slot(1 + numbers, self.dtype, self.device),
            *self._buffers.slots,
        ]
        self._first_gradient = len(slots)
        self._packing = packing_of((*slots, *[slot_like(trainable[index]) for index in self._dense]), len(slots))
        self._seen: dict[int, bytes] = {}

    def _early_buckets(
        self, loss: torch.Tensor, vectors: dict[int, torch.Tensor], storages: set[int]
    ) -> tuple[list[list[int]], Callable[[int], None]]:
        """Returns the parameters of each gradient bucket that can leave during the backward pass, and what sends it."""
        listener, packing, trainable = current_listener(), self._packing, self._gradients.trainable
        # A backward pass within the backward pass may add to a gradient that has already left.
        if not listener or not (graph := graph_of(loss)).is_complete:
            return [], lambda number: None
        reached = set(map(id, graph.leaves))
        slots = [[slot for place in bucket for slot in packing.members[place]] for bucket in packing.buckets]
        indexes = [[self._dense[slot - self._first_gradient] for slot in bucket] for bucket in slots]

        def send(number: int) -> None:
            tensors: list[Gradient] = [None] * (self._first_gradient + len(self._dense))
            for slot, index in zip(slots[number], indexes[number], strict=True):
                tensors[slot] = _if_dense(trainable[index].grad)
            ready = {place: self._vector(place, tensors, storages) for place in packing.buckets[number]}
            vectors.update(ready)
            listener(ready)

        return [[index for index in bucket if id(trainable[index]) in reached] for bucket in indexes], send

    def _summands(
        self, others: list[Gradient], gradients: list[Gradient], vectors: dict[int, torch.Tensor], storages: set[int]
    ) -> Summands:
        tensors = others + [_if_dense(gradients[index]) for index in self._dense]
        places = range(len(self._packing.members))
        dense = [vectors[place] if place in vectors else self._vector(place, tensors, storages) for place in places]
        return dense + [as_rows(gradients[index], self._gradients.trainable[index]) for index in self._sparse]

    def _vector(self, place: int, tensors: list[Gradient], storages: set[int]) -> torch.Tensor:
        """Returns a vector that the sum may overwrite. Autograd can give two parameters views of the same memory."""
        vector = self._packing.vector(place, tensors)
        if (storage := vector.untyped_storage().data_ptr()) in storages:
            return vector.clone()
        storages.add(storage)
        return vector

    def _read(self, flags: torch.Tensor, ran_all: bool) -> tuple[Sequence[int], Sequence[bool]]:
        """Returns the kinds of gradient that each parameter got from any node, and which watched buffers changed."""
        if ran_all:  # Then the host need not wait for the device.
            joined = functools.reduce(int.__or__, map(int.from_bytes, self._seen.values()), 0)
            return joined.to_bytes(len(self._gradients.names)), self._buffers.changed
        counts, length = flags.tolist(), len(self._gradients.names)
        pairs = zip(counts[:length], counts[length:], strict=False)
        kinds = [_DENSE * bool(dense) | _SPARSE * bool(sparse) for dense, sparse in pairs]
        return kinds, [bool(count) for count in counts[2 * length : -1]]

    def _widen(self, kinds: Sequence[int], changed: Sequence[bool]) -> bool:
        """Makes room in the plan for what the nodes had to leave out. Returns whether there was any such thing."""
        plan, names = self._plan, self._gradients.names
        self._plan = Plan(
            plan.unused and plan.unused - {name for name, kind in zip(names, kinds, strict=True) if kind},
            plan.sparse | {name for name, kind in zip(names, kinds, strict=True) if kind & _SPARSE},
            plan.large_buffers | {name for name, each in zip(self._buffers.watched, changed, strict=True) if each},
        )
        if self._plan.large_buffers != plan.large_buffers:
            self._buffers = Buffers(self.modules, self._plan.large_buffers)
        return self._plan != plan


def _if_dense(gradient: Gradient) -> Gradient:
    return None if gradient is None or gradient.is_sparse else gradient


@functools.lru_cache(64)
def _flags(kinds: bytes, changed: bytes, device: torch.device) -> torch.Tensor:
    """Returns a 1 for each dense gradient, each sparse gradient and each changed buffer, and one that counts nodes."""
    flags = [*(kind == _DENSE for kind in kinds), *(kind == _SPARSE for kind in kinds), *changed, 1]
    return torch.tensor(flags, dtype=torch.float32, device=device)
