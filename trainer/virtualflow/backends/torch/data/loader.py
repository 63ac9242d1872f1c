"""`vf.DataLoader`."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import default_collate

from virtualflow.backends.torch.data.batch import Batch
from virtualflow.backends.torch.data.positions import Positions
from virtualflow.backends.torch.loop import current
from virtualflow.core import runtime
from virtualflow.core.arguments import agreed
from virtualflow.core.data.order import Order
from virtualflow.core.streams import Stream


class DataLoader:
    """Yields global batches, which `vf.backward` and `vf.evaluate` cut into `virtual_nodes`."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = None,
        shuffle: bool = False,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        drop_last: bool = False,
        *,
        virtual_nodes: int | None = None,
    ) -> None:
        job = runtime.current()
        self.dataset, self.shuffle, self.drop_last = dataset, shuffle, drop_last
        self.collate_fn = collate_fn or default_collate
        self.batch_size = batch_size or job.global_batch_size or 1
        self.virtual_nodes = agreed("virtual_nodes", virtual_nodes, "virtualNodes", job.virtual_nodes) or 1

    def __len__(self) -> int:
        return Order(len(self.dataset), self.batch_size, False, Stream(()), self.drop_last).batches

    def __iter__(self) -> Iterator[Batch]:
        return current.running.read(self) if current.running else self.outside_loop()

    def outside_loop(self) -> Iterator[Batch]:
        """Makes a pass on this worker alone."""
        positions = Positions(Stream((runtime.current().seed, "outside")))
        while (batch := positions.read("outside", self, None)) is not None:
            yield batch
            if positions.consume("outside"):
                return
