"""`vf.DataLoader`."""

import inspect
import itertools
import linecache
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DistributedSampler, IterableDataset, IterDataPipe, default_collate

from virtualflow.backends.torch.data.batch import Batch
from virtualflow.backends.torch.data.description import Description
from virtualflow.backends.torch.data.iterable_source import IterableSource
from virtualflow.backends.torch.data.map_source import MapSource
from virtualflow.backends.torch.data.positions import LoaderSource
from virtualflow.backends.torch.data.processes import Settings
from virtualflow.backends.torch.data.readers import Recipe
from virtualflow.backends.torch.loop.passes import Pass
from virtualflow.core import codec, runtime
from virtualflow.core.arguments import agreed, positive
from virtualflow.core.errors import FatalError
from virtualflow.core.own_code import is_own_file
from virtualflow.core.state.for_statement import Site
from virtualflow.core.streams import Stream

_OF_JOB: Any = object()
_serial_numbers = itertools.count()


class DataLoader(torch.utils.data.DataLoader):
    """Yields global batches, which `vf.backward` and `vf.evaluate` cut into `virtual_nodes`.

    It takes the arguments of PyTorch's `DataLoader`. `batch_size` is the global batch. It and `virtual_nodes` default
    to the job's, and outside a job to 1. Each worker loads only its own rows of a map-style dataset, and random
    augmentation is seeded for each example. `collate_fn` sees the whole batch, for which workers send each other their
    examples, unless `collate_per_node=True` asks for each virtual node's rows to be collated by themselves.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = _OF_JOB,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        *arguments: Any,
        virtual_nodes: int | None = None,
        collate_per_node: bool = False,
        **options: Any,
    ) -> None:
        job = runtime.current()
        if batch_size is _OF_JOB:
            batch_size = (batch_sampler is None and job.global_batch_size) or 1
        if isinstance(dataset, torch.utils.data.DataLoader):
            raise FatalError("vf.DataLoader takes a dataset, not a loader. Use it in place of PyTorch's DataLoader.")
        try:
            size = positive("batch_size", batch_size)
            super().__init__(dataset, size, shuffle, sampler, batch_sampler, *arguments, **options)
        except ValueError as error:
            raise FatalError(str(error)) from None
        _refuse_sharding(self, dataset)
        self.virtual_nodes = agreed("virtual_nodes", virtual_nodes, "virtualNodes", job.virtual_nodes) or 1
        self.origin = None if job.busy else _origin()
        """A checksum of where the script made it, or None if that was within a `vf` call."""
        self.serial_number = next(_serial_numbers)
        """It gives only the order in which this process has made its loaders."""
        per_node = collate_per_node or self.collate_fn is default_collate
        recipe = Recipe(dataset, self.collate_fn, self.virtual_nodes, self.batch_sampler is None, per_node)
        settings = Settings(
            self.num_workers, self.prefetch_factor or 0, self.multiprocessing_context, self.worker_init_fn, self.timeout
        )
        self.description = Description(self, recipe, settings)
        self._passes_alone = job.calls, 0

    @property
    def fingerprint(self) -> dict[str, str]:
        """What must be equal on all workers and in a resumed job."""
        return dict(self.description.fingerprint)

    def __iter__(self) -> Iterator[Batch]:
        return Pass(self, Site.of(inspect.currentframe().f_back))  # type: ignore[union-attr, arg-type]

    def open(self, stream: Stream) -> LoaderSource:
        """Returns the batches, in an order and with random numbers that follow from `stream`."""
        kind = IterableSource if isinstance(self.dataset, IterableDataset) else MapSource
        return kind(self, self.description, stream)

    def outside_loop(self) -> Iterator[Batch]:
        """Makes a pass on this worker alone, which changes nothing for those within `vf.epochs`."""
        job = runtime.current()
        # A newcomer skips the passes within earlier calls, so they are counted from the last one.
        calls, count = self._passes_alone if self._passes_alone[0] == job.calls else (job.calls, 0)
        self._passes_alone = calls, count + 1
        return self.whole_batches(Stream((job.seed, calls, "outside", count)))

    def whole_batches(self, stream: Stream, is_wanted: Callable[[int], bool] = lambda index: True) -> Iterator[Batch]:
        """Makes a pass with no position, and loads ahead all rows of those batches whose index is wanted."""
        source = self.open(stream)
        try:
            for index in itertools.count():
                if (batch := source.read_whole(0, index, is_wanted)) is None:
                    return
                yield batch
        finally:
            source.close()


def _refuse_sharding(loader: torch.utils.data.DataLoader, dataset: Any) -> None:
    samplers = loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)
    if any(isinstance(sampler, DistributedSampler) for sampler in samplers):
        raise FatalError(
            "A DistributedSampler gives each process a fixed share of the data, but vf.DataLoader cuts each global "
            "batch among the workers itself. Remove the sampler, pass shuffle=True, and make batch_size the global one."
        )
    if isinstance(dataset, IterDataPipe) and loader.num_workers > 1:
        raise FatalError(
            "A DataPipe is not sharded among loader processes. Pass num_workers=1, or use an IterableDataset that "
            "shards by get_worker_info()."
        )


def _origin() -> str:
    """Returns the script's own lines that are running. They go by their text, since a resumed script may move them."""
    lines = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
    texts = (linecache.getline(path, line).strip() or str(line) for path, line in lines if is_own_file(path))
    return codec.checksum(list(texts))
