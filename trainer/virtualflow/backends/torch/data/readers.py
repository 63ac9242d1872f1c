"""Calls the script's dataset and `collate_fn`. A reader lives in the worker, or in each of its loader processes."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from virtualflow.backends.torch.data.cutting import Collated, by_first_axis, by_trial
from virtualflow.backends.torch.data.nesting import is_dense, mapped
from virtualflow.backends.torch.data.seeding import Draws, Seeder
from virtualflow.core.errors import FatalError
from virtualflow.core.mapping.mapping import node_examples
from virtualflow.core.streams import Stream


@dataclass(frozen=True)
class Recipe:
    """How a loader makes a batch of its examples."""

    dataset: Any
    collate: Callable[[Any], Any]
    virtual_nodes: int
    is_batched: bool
    """Whether each of the dataset's items is a whole batch already, as with `batch_size=None`."""
    per_node: bool
    """Whether each virtual node's rows are collated by themselves."""


@dataclass(frozen=True)
class InMicroBatches:
    """A `collate_fn` for gradient accumulation, which collates each run of `size` examples by itself."""

    collate: Callable[[Any], Any]
    size: int | None
    drop_last: bool
    are_cut: bool
    """Whether a micro-batch will be cut into virtual nodes."""

    def __call__(self, examples: list[Any]) -> list[Collated]:
        size = self.size or len(examples)
        runs = (examples[start : start + size] for start in range(0, len(examples), size))
        return [
            by_trial(self.collate, run) if self.are_cut else Collated(self.collate(run), len(run))
            for run in runs
            if len(run) == size or not self.drop_last
        ]


def base_of(dataset: Any, indexes: Any) -> tuple[Any, Any]:
    """Returns the dataset under any `Subset`s, and the indexes into it."""
    while type(dataset) is Subset:
        dataset, indexes = dataset.dataset, [dataset.indices[index] for index in indexes]
    return dataset, indexes


def tensors_of(dataset: Any) -> tuple[torch.Tensor, ...] | None:
    """Returns the tensors of a plain `TensorDataset`, whose rows can be picked at once."""
    base, _ = base_of(dataset, ())
    return base.tensors if type(base) is TensorDataset and all(map(is_dense, base.tensors)) else None


class Reader:
    """What the readers of both kinds of dataset share. Each method's `stream` is that of the batch."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self._collating = Seeder(None if recipe.collate is default_collate else recipe.collate)

    def collate(self, examples: list[Any], stream: Stream) -> Collated:
        """Collates examples together, and finds where the result has its rows."""
        recipe = self.recipe
        if recipe.collate is default_collate and not recipe.is_batched:
            return by_first_axis(default_collate(examples), len(examples))

        def seeded(given: Any) -> Any:
            self._collating.seed(stream.at("collate"))
            return recipe.collate(given)

        def collate() -> Collated:
            # A function may change its examples, and those that come from another worker are contiguous.
            given = [mapped(_contiguous, example) for example in examples]
            if recipe.is_batched:
                return by_first_axis(seeded(given[0]))
            is_cut = recipe.virtual_nodes > 1 and not isinstance(recipe.collate, InMicroBatches)
            return by_trial(seeded, given) if is_cut else Collated(seeded(given), len(given))

        return self._collating.run(collate)


def _contiguous(leaf: Any) -> Any:
    return leaf.contiguous() if is_dense(leaf) else leaf.copy() if isinstance(leaf, list) else leaf


class MapReader(Reader):
    """Reads examples by their indexes. `indexes` are always those of the whole batch."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self._reading = Seeder(recipe.dataset)

    def examples(self, indexes: list[Any], nodes: list[int], stream: Stream) -> dict[int, list[Any]]:
        """Returns the examples of some virtual nodes."""
        return self._reading.run(lambda: {node: self._read(indexes, node, stream) for node in nodes})

    def parts(self, indexes: list[Any], nodes: list[int], stream: Stream) -> dict[int, Collated]:
        """Returns the rows of some virtual nodes, each collated by themselves."""
        examples = self.examples(indexes, nodes, stream)
        return {node: self.collate(examples[node], stream.at("node", node)) for node in nodes}

    def whole(self, indexes: list[Any], stream: Stream) -> Collated:
        """Returns all rows, collated together."""
        examples = self.examples(indexes, list(range(min(self.recipe.virtual_nodes, len(indexes)))), stream)
        return self.collate(list(itertools.chain.from_iterable(examples.values())), stream)

    def _read(self, indexes: list[Any], node: int, stream: Stream) -> list[Any]:
        rows = node_examples(len(indexes), self.recipe.virtual_nodes, node)
        dataset, own = self.recipe.dataset, indexes[rows.start : rows.stop]
        if not self.recipe.is_batched:
            dataset, own = base_of(dataset, own)
            if getattr(dataset, "__getitems__", None):
                self._reading.seed(stream.at(rows.start))
                return _as_examples(dataset.__getitems__(own), len(own))
        if type(dataset) in (list, tuple, TensorDataset):
            return [dataset[index] for index in own]
        examples = []
        for row, index in zip(rows, own, strict=True):
            self._reading.seed(stream.at(row))
            examples.append(dataset[index])
        return examples


def _as_examples(result: Any, count: int) -> list[Any]:
    if not (isinstance(result, list) and len(result) == count):
        raise FatalError(
            f"The dataset's __getitems__ returned a {type(result).__name__} for {count} indexes. Make it return a list "
            "with one example for each index. A dataset that makes whole batches needs batch_size=None, and a sampler "
            "that yields lists of indexes."
        )
    return result


class IterableReader(Reader):
    """Reads an iterable dataset's batches in its own order."""

    _examples: Iterator[Any]
    _draws: Draws

    def __init__(self, recipe: Recipe, batch_size: int, drop_last: bool) -> None:
        super().__init__(recipe)
        self._batch_size, self._least = batch_size, batch_size if drop_last else 1

    def begin(self, stream: Stream) -> None:
        """Begins a pass."""
        self._stream, self._count = stream, 0
        self._draws = Draws(stream)
        # A finished iterator is not asked again, as in PyTorch.
        self._examples = itertools.chain(self._draws.run(lambda: iter(self.recipe.dataset)))

    def next(self) -> Collated | None:
        """Returns the next batch, or None at the end of the pass."""
        examples = self._draws.run(lambda: list(itertools.islice(self._examples, self._batch_size)))
        self._count += 1
        return self.collate(examples, self._stream.at(self._count)) if len(examples) >= self._least else None
