"""The batches of an iterable dataset. Its rows cannot be told apart before they are read, so each worker reads all."""

import collections
from collections.abc import Callable

import torch

from virtualflow.backends.torch.data.batch import Batch
from virtualflow.backends.torch.data.cutting import Collated
from virtualflow.backends.torch.data.description import Description
from virtualflow.backends.torch.data.nesting import arrays_in
from virtualflow.backends.torch.data.processes import Pending, Processes
from virtualflow.backends.torch.data.readers import IterableReader
from virtualflow.core import runtime
from virtualflow.core.data.checksums import checksum_of_leaves
from virtualflow.core.streams import Stream
from virtualflow.core.task import Group


class IterableSource:
    """Takes whole batches from the loader processes in turn, as PyTorch does, and always one ahead of the script.

    To get to a later position it reads and discards what lies between.
    """

    replays = True

    def __init__(self, loader: torch.utils.data.DataLoader, description: Description, stream: Stream) -> None:
        self._loader, self._description, self._stream = loader, description, stream
        self._keeps_dataset = loader.persistent_workers or not loader.num_workers
        is_of_hugging_face = type(loader.dataset).__module__.startswith("datasets.")
        self.remembers = self._keeps_dataset and not is_of_hugging_face
        """Whether a pass may depend on earlier ones."""
        self._processes: Processes | None = None
        self._asked: collections.deque[tuple[int, Pending]] = collections.deque()
        self._at = -1, 0
        self._current: Collated | None = None
        self._next: Collated | None = None

    def read(self, pass_index: int, index: int, nodes: range) -> Batch | None:
        """Returns a batch, or None past the end of the pass."""
        if pass_index != self._at[0] or index < self._at[1]:
            self._begin(pass_index)
        if index > self._at[1] + 1:
            runtime.current().warn(
                "DataReplayed",
                "This worker reads and discards batches to catch up with the job's data: the state of a "
                f"{type(self._loader.dataset).__name__} cannot be saved. A dataset with __getitem__ needs no replay.",
            )
        while self._at[1] < index:
            self._current, self._next = self._next, self._take()
            self._at = pass_index, self._at[1] + 1
        if (whole := self._current) is None:
            return None
        contents = self._description.cut(lambda: whole)
        return self._description.batch(contents, lambda: int(checksum_of_leaves(list(arrays_in(whole.value))), 16))

    def complete(self, group: Group | None) -> None:
        pass

    def read_whole(self, pass_index: int, index: int, is_wanted: Callable[[int], bool]) -> Batch | None:
        return self.read(pass_index, index, range(0))

    def ends_after(self, index: int) -> bool:
        return self._next is None

    def close(self) -> None:
        if self._processes:
            self._processes.stop()
        self._processes, self._at = None, (-1, 0)

    def _begin(self, pass_index: int) -> None:
        loader, settings, stream = self._loader, self._description.settings, self._stream.at(pass_index)
        if not self._keeps_dataset:
            self.close()
        if not self._processes:
            reader = IterableReader(self._description.recipe, loader.batch_size or 1, loader.drop_last)
            self._processes = Processes(reader, settings, stream)
        turns = range(max(1, settings.count))
        for begun in [self._processes.submit(turn, "begin", stream.at("reader", turn)) for turn in turns]:
            begun()
        self._asked.clear()
        for turn in list(turns) * max(1, settings.prefetch):
            self._ask(turn)
        self._at, self._next = (pass_index, -1), self._take()

    def _ask(self, turn: int) -> None:
        assert self._processes
        self._asked.append((turn, self._processes.submit(turn, "next")))

    def _take(self) -> Collated | None:
        while self._asked:
            turn, pending = self._asked.popleft()
            if collated := pending():
                self._ask(turn)
                return collated
        return None
