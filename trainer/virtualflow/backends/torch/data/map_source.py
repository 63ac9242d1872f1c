"""The batches of a dataset that is read by index. A worker loads only the rows of its own virtual nodes."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from virtualflow.backends.torch.data import packing
from virtualflow.backends.torch.data.batch import Batch, Contents
from virtualflow.backends.torch.data.cutting import Collated, joined
from virtualflow.backends.torch.data.description import Description
from virtualflow.backends.torch.data.nesting import arrays_in
from virtualflow.backends.torch.data.processes import Pending, Processes
from virtualflow.backends.torch.data.readers import MapReader, Recipe, base_of, tensors_of
from virtualflow.backends.torch.data.sampling import AHEAD, Sampling, may_remember, sampling_of
from virtualflow.core.data.leaves import checksum
from virtualflow.core.errors import FatalError
from virtualflow.core.mapping.mapping import node_examples
from virtualflow.core.streams import Stream
from virtualflow.core.task import Group


class MapSource:
    """Reads any batch of any pass, and loads the following ones ahead if there are loader processes."""

    replays = False
    _sampling: Sampling
    _processes: Processes

    def __init__(self, loader: torch.utils.data.DataLoader, description: Description, stream: Stream) -> None:
        self.remembers = may_remember(loader)
        """Whether a pass may depend on earlier ones."""
        self._loader, self._description, self._stream = loader, description, stream
        self._recipe = recipe = description.recipe
        self._is_apart = recipe.per_node and not recipe.is_batched
        self._tensors = tensors_of(recipe.dataset) if self._is_apart and recipe.collate is default_collate else None
        settings = description.settings
        self._depth = 0 if self._tensors else min(settings.count * settings.prefetch, AHEAD - 1)
        # Rows that cost nothing to read are not worth an exchange.
        is_free = type(base_of(recipe.dataset, ())[0]) in (list, tuple) or tensors_of(recipe.dataset)
        self._shares = not (self._is_apart or recipe.is_batched or is_free or recipe.virtual_nodes == 1)
        self._peers_help = True
        """Whether the last exchange brought all other rows. If not, this worker loads them ahead."""
        self._can_pack = True
        self._at = -1, 0
        self._fetches: dict[int, _Fetch] = {}

    def read(self, pass_index: int, index: int, nodes: range) -> Batch | None:
        """Returns a batch, or None past the end of the pass. The rows of `nodes` are loaded ahead."""
        fetches = self._window(pass_index, index, self._depth if nodes or not self._peers_help else 0)
        for fetch in fetches:
            if self._tensors:
                break
            if self._is_apart or (self._shares and self._peers_help and len(nodes) < self._recipe.virtual_nodes):
                fetch.request("parts" if self._is_apart else "examples", nodes)
            elif nodes or not self._peers_help:
                fetch.request_whole()
        return self._batch(fetches[0]) if fetches else None

    def complete(self, group: Group | None) -> None:
        """Waits for this worker's rows of the batch just read, and exchanges examples if they are collated together."""
        fetch = self._fetches[self._at[1]]
        if self._tensors:
            return
        self._processes.start()
        fetch.wait()
        if self._shares and group:
            # Every worker makes this exchange, whatever it has loaded.
            shared = group.gather(lambda node: self._offer(fetch, node) if group.size > 1 else None)
            self._peers_help = None not in shared
            fetch.receive(shared)

    def read_whole(self, pass_index: int, index: int, is_wanted: Callable[[int], bool]) -> Batch | None:
        """Like `read`, but loads ahead all rows of those batches that are wanted."""
        fetches = self._window(pass_index, index, self._depth)
        for fetch in fetches:
            if not self._tensors and is_wanted(fetch.index):
                fetch.request_whole()
        return self._batch(fetches[0]) if fetches else None

    def ends_after(self, index: int) -> bool:
        return self._sampling.indexes(index + 1) is None

    def close(self) -> None:
        if self._at[0] >= 0:
            self._processes.stop()
        self._at, self._fetches = (-1, 0), {}

    def _offer(self, fetch: "_Fetch", node: int) -> Any:
        packed = packing.pack(fetch.examples(node)) if self._can_pack else None
        self._can_pack = packed is not None
        return packed

    def _window(self, pass_index: int, index: int, depth: int) -> list["_Fetch"]:
        """Moves to a batch, and returns it with up to `depth` later ones."""
        if pass_index != self._at[0] or index < self._at[1]:
            self.close()
            self._sampling = sampling_of(self._loader, pass_index, self._stream)
            # Each pass has new processes, so that they see the dataset as a newcomer's would.
            reader = MapReader(self._recipe)
            self._processes = Processes(reader, self._description.settings, self._stream.at(pass_index))
        self._at = pass_index, index
        self._sampling.reach(index)
        self._fetches = {each: fetch for each, fetch in self._fetches.items() if each >= index}
        window = []
        for each in range(index, index + depth + 1):
            if each not in self._fetches:
                if (indexes := self._sampling.indexes(each)) is None:
                    break
                self._fetches[each] = _Fetch(self._processes, each, indexes, self._stream.at(pass_index, each))
            window.append(self._fetches[each])
        return window

    def _batch(self, fetch: "_Fetch") -> Batch:
        if not fetch.indexes:
            raise FatalError(f"The batch_sampler's batch {fetch.index} is empty. Have it skip such batches.")
        contents: Contents
        if self._tensors:
            contents = _Picked(self._recipe, self._tensors, fetch.indexes)
        else:
            contents = fetch if self._is_apart else self._description.cut(fetch.whole)
        batch = self._description.batch(contents, lambda: checksum(list(arrays_in(fetch.indexes))))
        batch.example_indexes = fetch.indexes
        return batch


class _Fetch:
    """What has been asked for of one batch. It is also the `Contents` of one whose nodes are collated apart."""

    def __init__(self, processes: Processes, index: int, indexes: list[Any], stream: Stream) -> None:
        self.index, self.indexes, self.rows = index, indexes, len(indexes)
        self._processes, self._stream = processes, stream
        self._recipe = processes.reader.recipe
        self._nodes = range(min(self._recipe.virtual_nodes, self.rows))
        self._of_nodes: dict[int, Pending] = {}
        self._whole: Pending | None = None

    def request(self, method: str, nodes: Iterable[int]) -> None:
        if missing := [node for node in nodes if node in self._nodes and node not in self._of_nodes]:
            pending = self._processes.submit(self.index, method, self.indexes, missing, self._stream)
            self._of_nodes |= dict.fromkeys(missing, pending)

    def request_whole(self) -> None:
        if not (self._whole or self._of_nodes):
            self._whole = self._processes.submit(self.index, "whole", self.indexes, self._stream)

    def wait(self) -> None:
        for pending in filter(None, {self._whole, *self._of_nodes.values()}):
            pending()

    def examples(self, node: int) -> list[Any]:
        self.request("examples", [node])
        return self._of_nodes[node]()[node] if node in self._nodes else []

    def receive(self, shared: list[Any]) -> None:
        """Takes the packed examples of each node, unless this worker has loaded them itself."""
        known = {node: shared[node] for node in self._nodes if shared[node] and node not in self._of_nodes}
        unpacked = functools.cache(lambda: {node: packing.unpack(packed) for node, packed in known.items()})
        self._of_nodes |= dict.fromkeys(known, unpacked)

    def rows_of(self, node: int) -> int:
        return len(node_examples(self.rows, self._recipe.virtual_nodes, node))

    def part(self, node: int) -> Collated:
        self.request("parts", [node])
        part: Collated = self._of_nodes[node]()[node]
        if self._recipe.virtual_nodes > 1 and (part.obstacle or part.rows != self.rows_of(node)):
            raise FatalError(
                "With collate_per_node=True, collate_fn must return one row for each example, but "
                f"{part.obstacle or f'it made {part.rows} of {self.rows_of(node)}'}. Remove that argument."
            )
        return part

    def whole(self) -> Collated:
        if not self._whole:
            if self._recipe.per_node and self._recipe.collate is not default_collate:
                self._whole = self._processes.submit(self.index, "whole", self.indexes, self._stream)
            elif self._of_nodes:
                self._whole = functools.cache(self._join)
            self.request_whole()
        assert self._whole
        whole: Collated = self._whole()
        return whole

    def _join(self) -> Collated:
        self.request("parts" if self._recipe.per_node else "examples", self._nodes)
        if self._recipe.per_node:
            parts = list(map(self.part, self._nodes))
            return Collated(joined([part.value for part in parts], parts[0].layout), self.rows, parts[0].layout)
        examples = [example for node in self._nodes for example in self.examples(node)]
        return self._processes.reader.collate(examples, self._stream)


class _Picked:
    """The `Contents` of a batch of a `TensorDataset`, whose rows are picked with one operation for each tensor."""

    def __init__(self, recipe: Recipe, tensors: tuple[torch.Tensor, ...], indexes: list[Any]) -> None:
        self.rows = len(indexes)
        self._tensors, self._virtual_nodes = tensors, recipe.virtual_nodes
        places = np.array(base_of(recipe.dataset, indexes)[1], np.int64)
        self._places = torch.from_numpy(np.where(places < 0, places + len(tensors[0]), places))
        self._picked: dict[range, Collated] = {}

    def rows_of(self, node: int) -> int:
        return len(node_examples(self.rows, self._virtual_nodes, node))

    def part(self, node: int) -> Collated:
        return self._pick(node_examples(self.rows, self._virtual_nodes, node))

    def whole(self) -> Collated:
        return self._pick(range(self.rows))

    def _pick(self, rows: range) -> Collated:
        if rows not in self._picked:
            places = self._places[rows.start : rows.stop]
            value = [tensor.index_select(0, places.to(tensor.device, non_blocking=True)) for tensor in self._tensors]
            self._picked[rows] = Collated(value, len(rows), dict.fromkeys(range(len(value)), 0))
        return self._picked[rows]
