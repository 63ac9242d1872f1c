"""Where a `vf` call is in the loaders that it reads."""

from typing import Any

from virtualflow.backends.torch.data.batch import Batch
from virtualflow.core.codec import Tree
from virtualflow.core.data.order import Order
from virtualflow.core.streams import Stream
from virtualflow.core.task import Group


class Positions:
    """A part of the training state. A loader is known by its role, which must be the same on every worker."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._at: dict[str, tuple[int, int]] = {}
        self._orders: dict[str, tuple[Any, Order]] = {}

    def save(self) -> Tree:
        return dict(self._at)

    def load(self, saved: Tree) -> None:
        self._at = dict(saved)

    def read(self, role: str, loader: Any, group: Group | None) -> Batch | None:
        """Returns the batch at the present position without moving past it, or None if the loader is empty."""
        if self._orders.get(role, (None,))[0] is not loader:
            settings = loader.batch_size, loader.shuffle, self._stream.at(role), loader.drop_last
            self._orders[role] = loader, Order(len(loader.dataset), *settings)
        order = self._orders[role][1]
        if not order.batches:
            return None
        indexes = order.indexes(*self._at.setdefault(role, (0, 0))).tolist()

        def load(rows: range) -> Any:
            return loader.collate_fn([loader.dataset[indexes[row]] for row in rows])

        return Batch(len(indexes), loader.virtual_nodes, load, 0)

    def consume(self, role: str) -> bool:
        """Moves past the batch just read. If that was the last of its pass, it returns true and starts a new one."""
        pass_index, index = self._at[role]
        has_ended = index + 1 == self._orders[role][1].batches
        self._at[role] = (pass_index + 1, 0) if has_ended else (pass_index, index + 1)
        return has_ended

    def restart(self, role: str) -> None:
        """Moves to the start of a new pass, unless nothing has been consumed of the present one."""
        pass_index, index = self._at.get(role, (0, 0))
        self._at[role] = pass_index + bool(index), 0

    def close(self) -> None:
        """Ends the loaders' processes."""
        self._orders.clear()
