"""One global batch, as `vf.DataLoader` yields it."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, Protocol

import torch

from virtualflow.backends.torch.data.cutting import Collated, Layout, axes_in, joined
from virtualflow.backends.torch.data.nesting import arrays_in, copy_of_leaf, is_dense, leaves, mapped
from virtualflow.backends.torch.internals import autograd
from virtualflow.core import runtime
from virtualflow.core.arguments import agreed
from virtualflow.core.audit.data_checksum import node_checksum
from virtualflow.core.errors import FatalError
from virtualflow.core.mapping.mapping import node_examples

_CHANGES = {"pop", "popitem", "update", "setdefault", "clear", "append", "extend", "insert", "remove", "sort"}
_CHANGED = (
    "The script changes a batch in place before vf.backward has cut it, and the virtual nodes would not see that. "
    "Make the change within the function that you pass to vf.backward."
)


class Contents(Protocol):
    """The rows of a batch, which may be loaded when they are first asked for. Nobody changes what it returns."""

    @property
    def rows(self) -> int: ...

    def rows_of(self, node: int) -> int: ...

    def part(self, node: int) -> Collated: ...

    def whole(self) -> Collated: ...


class Cut:
    """The `Contents` of a batch that is collated as a whole. If that cannot be cut, the first node has all rows."""

    def __init__(self, load: Callable[[], Collated], virtual_nodes: int, on_obstacle: Callable[[str], None]) -> None:
        self.whole = load
        self._on_obstacle = on_obstacle
        self._virtual_nodes = virtual_nodes
        self._parts: dict[int, Collated] = {}

    @property
    def rows(self) -> int:
        return self.whole().rows

    def rows_of(self, node: int) -> int:
        return len(self._rows(node))

    def part(self, node: int) -> Collated:
        if node not in self._parts:
            whole, rows = self.whole(), self._rows(node)
            if whole.obstacle and self._virtual_nodes > 1:
                self._on_obstacle(whole.obstacle)
            self._parts[node] = Collated(whole.cut(rows), len(rows), whole.layout)
        return self._parts[node]

    def _rows(self, node: int) -> range:
        whole = self.whole()
        if whole.obstacle:
            return range(0 if node else whole.rows)
        return node_examples(whole.rows, self._virtual_nodes, node)


class SideBySide:
    """The `Contents` of several batches that are computed at once, each by one virtual node."""

    def __init__(self, batches: list[Collated]) -> None:
        self.rows = sum(batch.rows for batch in batches)
        self._batches = batches

    def rows_of(self, node: int) -> int:
        return self._batches[node].rows if node < len(self._batches) else 0

    def part(self, node: int) -> Collated:
        return self._batches[node]

    def whole(self) -> Collated:
        return Collated([batch.value for batch in self._batches], self.rows)


class Batch:
    """A global batch, to be passed to `vf.backward`, which gives its function the rows of one virtual node at a time.

    Used in any other way, as in `x, y = batch` or `batch["labels"]`, it stands for all its rows, which this worker then
    has to load.
    """

    def __init__(
        self, contents: Contents, virtual_nodes: int, agreement: int, batch_size: int | None, is_pinned: bool
    ) -> None:
        self.virtual_nodes = virtual_nodes
        self.agreement = agreement
        """A word that is equal on all workers whose data agree."""
        self.example_indexes: list[Any] | None = None
        """What the sampler has yielded for the rows, if the dataset is read by index."""
        self.is_side_by_side = isinstance(contents, SideBySide)
        """Whether each node's part is a batch of its own, so that no rows meet and the nodes' losses add up."""
        self._contents = contents
        self._rows_of: dict[int, int] = {}
        self._batch_size = batch_size
        self._copy: Callable[[Any], Any] = _pinned_copy if is_pinned else copy_of_leaf
        self._layout: Layout = None
        self._ready: dict[int, tuple[Any, Layout]] = {}
        self._lent: list[tuple[list[torch.Tensor], object]] = []
        """The tensors that the script has taken from the batch itself, with their versions then."""

    @cached_property
    def rows(self) -> int:
        return self._contents.rows

    def rows_of(self, node: int) -> int:
        """Returns how many rows a virtual node has, which may be 0."""
        if node not in self._rows_of:
            self._rows_of[node] = self._contents.rows_of(node)
        return self._rows_of[node]

    def part(self, node: int, times: int = 1) -> Any:
        """Returns a copy of the collated rows of any virtual node that has some, repeated so many times."""
        if times == 1 and node in self._ready:
            value, self._layout = self._ready.pop(node)
            return value
        part = self._contents.part(node)
        self._layout = part.layout
        return mapped(self._copy, part.value if times == 1 else joined([part.value] * times, part.layout))

    def prepare(self, nodes: range) -> None:
        """Makes the next `part` of these nodes now.

        Between two nodes this code would be out of the processor's caches, and a copy to a GPU would wait for it.
        """
        self._ready = {node: (self.part(node), self._layout) for node in nodes if self.rows_of(node)}

    def whole(self) -> Any:
        """Returns a copy of all rows, collated together."""
        whole = self._contents.whole()
        self._layout = whole.layout
        return mapped(self._copy, whole.value)

    def row_axes(self, part: Any) -> list[tuple[torch.Tensor, int | None]]:
        """Returns each tensor of a `part` with the axis that holds its rows, or None if all nodes have it whole.

        Tensors in a list with an item for each row, such as a detector's images, are left out.
        """
        return list(axes_in(part, self._layout))

    def checksum(self, node: int) -> int:
        """Returns the checksum of a virtual node's rows, for the step's record."""
        return node_checksum(arrays_in(self._contents.part(node).value) if self.rows_of(node) else (), node)

    def micro_batches(self) -> list[Collated]:
        """Returns what `InMicroBatches` has made of the rows. Nobody may change it."""
        return list(self._contents.whole().value)

    def with_contents(self, contents: Contents, start: int) -> "Batch":
        """Returns a batch whose contents were made from some of these rows, the first of which is `start`."""
        other = Batch(contents, self.virtual_nodes, self.agreement, None, self._copy is _pinned_copy)
        other.example_indexes = self.example_indexes and self.example_indexes[start : start + contents.rows]
        return other

    def has_rows_of(self, other: "Batch") -> bool:
        """Returns whether both are the same batch, though one may have been moved."""
        return self._contents is other._contents

    def check_for_training(self) -> None:
        """Raises an error if its size is not the job's, or if the script has changed it."""
        if self._batch_size:
            agreed("batch_size", self._batch_size, "globalBatchSize", runtime.current().global_batch_size)
        if any(autograd.marks(tensors) != versions for tensors, versions in self._lent):
            raise FatalError(_CHANGED)

    def to(self, *arguments: Any, **options: Any) -> "Batch":
        """Returns the batch with `Tensor.to` applied to its tensors. In a container, integers keep their type."""

        def moved(leaf: Any) -> Any:
            if not isinstance(leaf := self._copy(leaf), torch.Tensor):
                return leaf
            result = leaf.to(*arguments, **options)
            keeps_type = result.dtype != leaf.dtype and not leaf.is_floating_point() and other._layout != 0
            return leaf.to(result.device) if keeps_type else result

        other = Batch(self._contents, self.virtual_nodes, self.agreement, self._batch_size, False)
        other._copy, other._lent = moved, list(self._lent)
        other.example_indexes = self.example_indexes
        return other

    def cuda(self, device: Any = None, non_blocking: bool = False) -> "Batch":
        return self.to("cuda" if device is None else device, non_blocking=non_blocking)

    @cached_property
    def _value(self) -> Any:
        value = self.whole()
        tensors = [leaf for leaf in leaves(value) if is_dense(leaf) and not leaf.is_inference()]
        self._lent.append((tensors, autograd.marks(tensors)))
        return value

    def __iter__(self) -> Iterator[Any]:
        return iter(self._value)

    def __len__(self) -> int:
        return len(self._value)

    def __bool__(self) -> bool:
        return True

    def __contains__(self, key: Any) -> bool:
        return key in self._value

    def __getitem__(self, key: Any) -> Any:
        return self._value[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        raise FatalError(_CHANGED)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or hasattr(Batch, name):
            return object.__getattribute__(self, name)
        if name in _CHANGES and not isinstance(self._value, torch.Tensor):
            raise FatalError(_CHANGED)
        return getattr(self._value, name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        def unwrapped(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(unwrapped, value))
            return value._value if isinstance(value, Batch) else value

        return function(*unwrapped(arguments), **{name: unwrapped(each) for name, each in (options or {}).items()})

    def __repr__(self) -> str:
        return f"<a batch of vf.DataLoader, for {self.virtual_nodes} virtual nodes>"


def _pinned_copy(leaf: Any) -> Any:
    if is_dense(leaf) and leaf.is_cpu:
        return torch.empty(leaf.shape, dtype=leaf.dtype, pin_memory=True).copy_(leaf)
    return copy_of_leaf(leaf)
