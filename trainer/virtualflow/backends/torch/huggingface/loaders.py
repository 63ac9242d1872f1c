"""Turns the loaders that `transformers.Trainer` makes into ours. They keep their samplers, and so their batches."""

import itertools
from collections.abc import Iterator
from typing import Any

import transformers
from torch.utils.data import BatchSampler, IterableDataset

from virtualflow.backends.torch.data.batch import Batch, SideBySide
from virtualflow.backends.torch.data.loader import DataLoader
from virtualflow.backends.torch.data.readers import InMicroBatches
from virtualflow.core.errors import FatalError


class _Steps:
    """A batch sampler that joins the micro-batches of each optimizer step."""

    def __init__(self, micro_batches: Any, count: int) -> None:
        self.sampler = getattr(micro_batches, "sampler", micro_batches)
        self.epoch = 0
        self._micro_batches, self._count = micro_batches, count

    def __len__(self) -> int:
        return -(-len(self._micro_batches) // self._count)

    def __iter__(self) -> Iterator[list[Any]]:
        # Accelerate's sampler counts its own passes, and a newcomer's replay would add to that.
        for sampler in (self._micro_batches, self.sampler):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(self.epoch)
        remaining = iter(self._micro_batches)
        while step := list(itertools.islice(remaining, self._count)):
            yield [index for micro_batch in step for index in micro_batch]


class StepLoader:
    """Has a `loader` whose every batch holds the micro-batches of one step, and shares those among the virtual nodes.

    If there are enough micro-batches, each goes whole to one node. Otherwise each in turn is cut among all nodes.
    """

    def __init__(self, plain: Any, args: transformers.TrainingArguments, virtual_nodes: int, must_cut: bool) -> None:
        count, batcher = args.gradient_accumulation_steps, _batch_sampler(plain)
        size = batcher.batch_size if type(batcher) is BatchSampler else None
        if count > 1 and not size:
            raise FatalError(
                f"vf.Trainer cannot accumulate the batches of a {type(batcher).__name__}, whose sizes may vary. Use "
                "another train_sampling_strategy or sampler, or gradient_accumulation_steps=1 and more virtual nodes."
            )
        self._cuts = must_cut or not size or min(size, virtual_nodes) > min(count, virtual_nodes)
        collate = InMicroBatches(
            plain.collate_fn, size, bool(size and batcher.drop_last), self._cuts and virtual_nodes > 1
        )
        self._steps = _Steps(batcher, count)
        batching: dict[str, Any] = {"batch_sampler": self._steps}
        if isinstance(plain.dataset, IterableDataset):
            batching = {"batch_size": batcher.batch_size * count}
        self.loader = DataLoader(
            plain.dataset, collate_fn=collate, virtual_nodes=virtual_nodes, **batching, **_options(plain)
        )

    def set_epoch(self, epoch: int) -> None:
        self._steps.epoch = epoch
        if hasattr(self.loader.dataset, "set_epoch"):
            self.loader.dataset.set_epoch(epoch)

    def rounds(self, batch: Batch) -> list[tuple[Batch, int]]:
        """Returns the batch of each `vf.backward` of a step, with the number of micro-batches in it."""
        micro_batches, description, width = batch.micro_batches(), self.loader.description, batch.virtual_nodes
        if self._cuts:
            rounds = [(description.cut(lambda each=each: each), 1) for each in micro_batches]  # type: ignore[misc]
        else:
            runs = (micro_batches[start : start + width] for start in range(0, len(micro_batches), width))
            rounds = [(SideBySide(run), len(run)) for run in runs]
        batches, start = [], 0
        for contents, count in rounds:
            batches.append((batch.with_contents(contents, start), count))
            start += contents.rows
        return batches


def for_evaluation(plain: Any) -> DataLoader:
    """Returns a loader of the same batches, which are not cut."""
    batcher = _batch_sampler(plain)
    batching = {"batch_sampler": batcher}
    if isinstance(plain.dataset, IterableDataset):
        batching = {"batch_size": batcher.batch_size, "drop_last": batcher.drop_last}
    collate = InMicroBatches(plain.collate_fn, None, False, False)
    return DataLoader(plain.dataset, collate_fn=collate, **batching, **_options(plain))


def _batch_sampler(plain: Any) -> Any:
    if isinstance(plain, DataLoader) or getattr(plain, "batch_sampler", None) is None:
        raise FatalError(
            "vf.Trainer needs its get_train_dataloader() and get_eval_dataloader() to return an ordinary "
            "torch.utils.data.DataLoader that makes batches. It shares those among the workers itself."
        )
    return plain.batch_sampler


def _options(plain: Any) -> dict[str, Any]:
    names = "num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context", "prefetch_factor"
    return {name: getattr(plain, name) for name in (*names, "persistent_workers")}
