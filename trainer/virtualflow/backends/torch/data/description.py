"""What a loader is, in terms that workers and checkpoints can compare."""

import zlib
from collections.abc import Callable, Sized
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from virtualflow.backends.torch.data.batch import Batch, Contents, Cut
from virtualflow.backends.torch.data.cutting import Collated
from virtualflow.backends.torch.data.nesting import arrays_in, bytes_of
from virtualflow.backends.torch.data.processes import Processes, Settings
from virtualflow.backends.torch.data.readers import MapReader, Recipe, base_of, tensors_of
from virtualflow.core import codec, runtime
from virtualflow.core.data import leaves
from virtualflow.core.data.checksums import checksum_of_array, checksum_of_leaves
from virtualflow.core.data.table import evenly_spaced
from virtualflow.core.errors import FatalError
from virtualflow.core.streams import Stream
from virtualflow.core.task import MAX_WORD

_SAMPLED_EXAMPLES = 32
_SAMPLED_FROM_MEMORY = 1024


@leaves.gather.register(torch.Tensor)
def _gather(leaf: torch.Tensor, indexes: Any) -> torch.Tensor:
    return leaf[torch.as_tensor(indexes)]


class Description:
    """A loader's settings and, in a job, a checksum of its dataset's values.

    That is taken as the loader is made. Later the script may have changed the dataset, and a newcomer's not as often.
    """

    def __init__(self, loader: torch.utils.data.DataLoader, recipe: Recipe, settings: Settings) -> None:
        self.recipe, self.settings = recipe, settings
        self._batch_size = loader.batch_size
        self._is_pinned = loader.pin_memory and torch.cuda.is_available()
        dataset = recipe.dataset
        sampler = loader.sampler if loader.batch_size or loader.batch_sampler is None else loader.batch_sampler
        self.fingerprint = {
            "examples": str(len(dataset)) if isinstance(dataset, Sized) else "uncounted",
            "batch size": str(loader.batch_size),
            "sampler": type(sampler).__name__,
            "drop_last": str(loader.drop_last),
            "virtual nodes": str(recipe.virtual_nodes),
        }
        if isinstance(dataset, torch.utils.data.IterableDataset):
            self.fingerprint["num_workers"] = str(loader.num_workers)
        elif runtime.is_in_job() and isinstance(dataset, Sized) and len(dataset):
            self.fingerprint["data's values"] = self._checksum_values()[:16]
        self._checksum = zlib.crc32(repr(self.fingerprint).encode())
        self._has_warned = False

    def cut(self, load: Callable[[], Collated]) -> Contents:
        """Returns the contents of a batch that is collated as a whole."""
        return Cut(load, self.recipe.virtual_nodes, self._warn_uncut)

    def batch(self, contents: Contents, checksum: Callable[[], int]) -> Batch:
        """Returns a batch. `checksum` covers what all workers know of it, which may be only its indexes."""
        agreement = (self._checksum ^ checksum()) & MAX_WORD if runtime.is_in_job() else 0
        return Batch(contents, self.recipe.virtual_nodes, agreement, self._batch_size, self._is_pinned)

    def _warn_uncut(self, obstacle: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            runtime.current().warn(
                "BatchNotCut",
                f"A batch cannot be cut into virtual nodes, because {obstacle}. So one worker computes all of it, "
                "which is right but slow. Have collate_fn pad the examples to tensors with a row for each.",
            )

    def _checksum_values(self) -> str:
        dataset = self.recipe.dataset
        base, indexes = base_of(dataset, range(len(dataset)))
        if tensors := tensors_of(dataset):
            sums = [checksum_of_array(tensor, range(len(tensor)), bytes_of) for tensor in tensors]
            return codec.checksum([sums, None if base is dataset else np.array(indexes, np.int64)])
        count = _SAMPLED_FROM_MEMORY if type(base) in (list, tuple) else _SAMPLED_EXAMPLES
        return self._checksum_sample(evenly_spaced(len(dataset), count).tolist())

    def _checksum_sample(self, indexes: list[int]) -> str:
        # Reading may open files, or need `worker_init_fn`, so it too is left to a loader process if there are any.
        processes = Processes(
            _SampleReader(self.recipe), replace(self.settings, count=min(1, self.settings.count)), Stream(())
        )
        try:
            first, of_all, again = processes.submit(0, "checksums", indexes)()
        except Exception:  # The script's sampler may have other keys. Any real fault comes again at the first batch.
            return "unknown"
        finally:
            processes.stop()
        if first == again:
            return str(of_all)
        if not runtime.current().exact:
            return "unknown"
        raise FatalError(
            f"The {type(self.recipe.dataset).__name__} gave two different values for example 0 from one seed, so a "
            "worker's examples would depend on what it has read before. Draw from torch, random, numpy.random or a "
            "generator that the dataset holds, do not make an unseeded generator for each example, and keep no "
            "counter in the dataset. Or give up equal bits with vf.init(exact=False)."
        )


class _SampleReader(MapReader):
    def checksums(self, indexes: list[int]) -> list[str]:
        """Returns checksums of the first example, of all, and of the first again."""
        return [self._checksum(some) for some in (indexes[:1], indexes, indexes[:1])]

    def _checksum(self, indexes: list[int]) -> str:
        each = (self.examples([index], [0], Stream((index,))) for index in indexes)
        return codec.checksum([checksum_of_leaves(list(arrays_in(example))) for example in each])
