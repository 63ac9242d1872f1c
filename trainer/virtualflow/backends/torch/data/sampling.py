"""The indexes of a map-style loader's batches: the core's order, or else what the script's sampler yields."""

import itertools
from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler, SubsetRandomSampler, WeightedRandomSampler

from virtualflow.backends.torch.data.seeding import Seeder
from virtualflow.core.data.order import Order
from virtualflow.core.streams import Stream

AHEAD = 256
"""A sampler is run so many batches at a time, since it may never end."""


class Sampling(Protocol):
    """The batches of one pass."""

    def reach(self, index: int) -> None:
        """Notes that this batch is being read. Earlier ones will not be asked for."""

    def indexes(self, index: int) -> list[Any] | None:
        """Returns a batch's indexes, or None past the end. It may be up to `AHEAD` batches after the one reached."""


def sampling_of(loader: torch.utils.data.DataLoader, pass_index: int, stream: Stream) -> Sampling:
    """Begins a pass."""
    batcher, sampler = loader.batch_sampler, _innermost(loader)
    for generator in (loader.generator, getattr(sampler, "generator", None)):
        if isinstance(generator, torch.Generator):
            stream = stream.at(generator.initial_seed())
    if type(batcher) is BatchSampler and _takes_each_once(sampler):
        shuffle = type(sampler) is RandomSampler
        return _Ordered(Order(len(sampler), batcher.batch_size, shuffle, stream, batcher.drop_last), pass_index)
    return _Sampled(loader.sampler if batcher is None else batcher, batcher is None, stream.at("order", pass_index))


def may_remember(loader: torch.utils.data.DataLoader) -> bool:
    """Returns whether the sampler could keep state from one pass to the next. PyTorch's own do not."""
    return type(_innermost(loader)) not in (
        SequentialSampler,
        RandomSampler,
        SubsetRandomSampler,
        WeightedRandomSampler,
    )


def _innermost(loader: torch.utils.data.DataLoader) -> Any:
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return sampler.sampler if type(sampler) is BatchSampler else sampler


def _takes_each_once(sampler: Any) -> bool:
    if type(sampler) is RandomSampler:
        return not sampler.replacement and len(sampler) == len(sampler.data_source)
    return type(sampler) is SequentialSampler


class _Ordered:
    def __init__(self, order: Order, pass_index: int) -> None:
        self._order, self._pass_index = order, pass_index

    def reach(self, index: int) -> None:
        pass

    def indexes(self, index: int) -> list[Any] | None:
        return self._order.indexes(self._pass_index, index).tolist() if index < self._order.batches else None


class _Sampled:
    def __init__(self, sampler: Any, yields_items: bool, stream: Stream) -> None:
        self._sampler, self._yields_items, self._stream = sampler, yields_items, stream
        self._seeder = Seeder(sampler, repeats=False)
        self._iterator: Iterator[Any] | None = None
        self._chunks: dict[int, list[list[Any]]] = {}
        self._drawn = 0

    def reach(self, index: int) -> None:
        # How far the sampler has run depends on the index alone, and not on how far a worker loads ahead.
        while self._drawn < index // AHEAD + 2:
            self._chunks[self._drawn] = self._seeder.run(self._draw)
            self._chunks.pop(self._drawn - 2, None)
            self._drawn += 1

    def indexes(self, index: int) -> list[Any] | None:
        chunk, place = divmod(index, AHEAD)
        return self._chunks[chunk][place] if place < len(self._chunks[chunk]) else None

    def _draw(self) -> list[list[Any]]:
        self._seeder.seed(self._stream.at(self._drawn))
        self._iterator = self._iterator or itertools.chain(self._sampler)
        return [[each] if self._yields_items else list(each) for each in itertools.islice(self._iterator, AHEAD)]
