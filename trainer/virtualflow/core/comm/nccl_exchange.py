"""The exchange on NCCL: a few large transfers, then a small one that carries the words and proves them whole.

All members must make NCCL's calls in one order, whenever their vectors are ready. So the order follows from the
gradient buckets alone: each call carries the first round of the next chunk, the second round of the one before, and so
on. A call runs on NCCL's stream while the framework's computes, and is waited for only before the next.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from virtualflow.core.backend import Backend, Tensor, Tensors
from virtualflow.core.comm.exchange import Exchange, MemberWords
from virtualflow.core.comm.flow import ALIGNMENT, Flow, Slice
from virtualflow.core.comm.nccl_engine import NcclEngine
from virtualflow.core.mapping import mapping
from virtualflow.core.mapping.routes import Transfer
from virtualflow.core.task import Overlap

CHUNK_ELEMENTS = 1 << 25
"""The host waits for each transfer, so there are few. A chunk's copies take GPU memory, so they are not larger."""


@dataclass
class _Chunk:
    """A run of elements that goes through the rounds of the routes, one round in each call of NCCL."""

    flow: Flow
    sends: dict[int, list[tuple[Transfer, Slice]]]
    """What is ready to be sent in each round."""
    round: int = 0
    """The round that the next call carries."""


@dataclass
class _Progress:
    """How far one sum has come."""

    offered: dict[int, dict[int, Tensor]] = field(default_factory=lambda: defaultdict(dict))
    """The vectors that have been offered, by their place and then by their block."""
    buckets: int = 0
    """How many gradient buckets are on their way."""
    bundles: list[tuple[dict[int, int], list[Callable[[], Tensor]]]] = field(default_factory=list)
    """For each bundle of joined vectors: their lengths by place, and a function for each chunk's total."""
    chunks: list[_Chunk] = field(default_factory=list)
    deliveries: list[Callable[[Tensor], None]] = field(default_factory=list)
    """One function for each vector that the call under way receives, which takes that vector."""


class NcclExchange(Exchange):
    """Moves tensors over an `NcclEngine` that has been formed."""

    def __init__(
        self, engine: NcclEngine, backend: Backend, mapping: mapping.Mapping, rank: int, on_transfer: Callable[[], None]
    ) -> None:
        super().__init__(backend, mapping, rank, on_transfer)
        self._engine = engine
        self._progress: _Progress | None = None

    def offer(self, overlap: Overlap, block: int, vectors: dict[int, Tensor]) -> None:
        progress = self._progress = self._progress or _Progress()
        for place, vector in vectors.items():
            progress.offered[place][block] = vector
        for bucket in overlap.buckets[progress.buckets :]:
            if any(len(progress.offered[place]) < len(self._blocks) for place in bucket):
                return
            self._send(progress, {place: [v for _, v in sorted(progress.offered[place].items())] for place in bucket})

    def share_words(self, words: Sequence[int]) -> MemberWords:
        return self._engine.confirm(words)

    def _gives_known_answers(self) -> bool:
        rank, size, tensors = self._rank, self._size, self._tensors
        # With rows this wide, each answer is read as NCCL left it, with no kernel to cut it out.
        ranks = np.arange(size, dtype=np.float32)[:, None].repeat(ALIGNMENT, 1)
        with self._devices.using(0):
            gathered = self._engine.all_gather(tensors.from_host(ranks[rank]))
            rows = tensors.from_host((rank * size + ranks).reshape(-1))
            self._engine.start(
                [(other, Slice(rows, other * ALIGNMENT, ALIGNMENT)) for other in range(size)],
                [(other, ALIGNMENT, ranks.dtype) for other in range(size)],
            )
            swapped = self._engine.wait()
        self._engine.confirm()
        return np.array_equal(list(map(tensors.to_host, gathered + swapped)), [*ranks, *(ranks * size + rank)])

    def _gather(self, vector: Tensor, length: int) -> list[Tensor]:
        with self._devices.using(0):
            vector = self._engine.padded(vector, length)
            chunks = [
                self._engine.all_gather(self._tensors.cut(vector, *chunk))
                for chunk in self._chunks(length, CHUNK_ELEMENTS)
            ]
            return [self._tensors.join(pieces) for pieces in zip(*chunks, strict=True)]

    def _sum_dense(
        self, columns: Sequence[Sequence[Tensor]], words: Sequence[int], overlap: Overlap
    ) -> tuple[list[Tensor], MemberWords]:
        progress, self._progress = self._progress or _Progress(), None
        rest = sorted(set(range(len(columns))).difference(*overlap.buckets))
        for bucket in [*overlap.buckets, rest][progress.buckets :]:
            self._send(progress, {place: columns[place] for place in bucket})
        totals: dict[int, Tensor] = {}
        with self._devices.using(0):
            while progress.chunks or progress.deliveries:
                self._call(progress)
            self._engine.wait()
            for lengths, chunks in progress.bundles:
                vectors = self._tensors.split(self._tensors.join([total() for total in chunks]), list(lengths.values()))
                totals |= zip(lengths, vectors, strict=True)
        all_words = self._engine.confirm(words)
        self._engine.note_success()
        return [totals[place] for place in range(len(columns))], all_words

    def _confirm(self) -> None:
        self._engine.confirm()
        self._engine.note_success()

    def _send(self, progress: _Progress, bucket: Mapping[int, Sequence[Tensor]]) -> None:
        progress.buckets += 1
        with self._devices.using(0):
            for places in _bundles(self._tensors, {place: partials[0] for place, partials in bucket.items()}):
                partials = list(map(self._tensors.join, zip(*(bucket[place] for place in places), strict=True)))
                chunks = [
                    self._send_chunk(progress, [self._tensors.cut(vector, *chunk) for vector in partials])
                    for chunk in self._chunks(partials[0].shape[0], CHUNK_ELEMENTS)
                ]
                progress.bundles.append(({place: bucket[place][0].shape[0] for place in places}, chunks))

    def _send_chunk(self, progress: _Progress, partials: list[Tensor]) -> Callable[[], Tensor]:
        if not self._exact:
            self._engine.wait()
            total = self._engine.start_all_reduce(*partials)
            return lambda: total
        sends: dict[int, list[tuple[Transfer, Slice]]] = defaultdict(list)
        flow = self._new_flow(partials[0].shape[0], lambda *send: sends[send[0].round].append(send))
        for block, vector in zip(self._blocks, partials, strict=True):
            flow.put(block, vector)
        progress.chunks.append(_Chunk(flow, sends))
        self._call(progress)
        return flow.close

    def _call(self, progress: _Progress) -> None:
        """Waits for the last call, and starts the next round of every chunk."""
        for deliver, vector in zip(progress.deliveries, self._engine.wait(), strict=True):
            deliver(vector)
        sends, receives, progress.deliveries = [], [], []
        for chunk in progress.chunks:
            flow = chunk.flow
            # Between two members, sends and receives pair up by their order.
            for transfer, piece in sorted(chunk.sends.pop(chunk.round, []), key=lambda send: _order(send[0])):
                sends.append((transfer.receiver, piece))
            for transfer in sorted((each for each in flow.receives if each.round == chunk.round), key=_order):
                receives.append((transfer.sender, len(flow.elements(transfer.units)), flow.dtype))
                progress.deliveries.append(partial(flow.receive, transfer))
            chunk.round += 1
        progress.chunks = [chunk for chunk in progress.chunks if chunk.round < chunk.flow.rounds]
        if sends or receives:
            self._engine.start(sends, receives)


def _order(transfer: Transfer) -> tuple[int, int]:
    return transfer.block.start, transfer.units.start


def _bundles(tensors: Tensors, vectors: Mapping[int, Tensor]) -> Iterator[list[int]]:
    """Yields the places of vectors that travel joined. They have one type, and fill no more than a chunk."""
    for dtype in dict.fromkeys(tensors.dtype(vector) for vector in vectors.values()):
        bundle: list[int] = []
        length = 0
        for place in (place for place, vector in vectors.items() if tensors.dtype(vector) == dtype):
            if bundle and length + vectors[place].shape[0] > CHUNK_ELEMENTS:
                yield bundle
                bundle, length = [], 0
            bundle.append(place)
            length += vectors[place].shape[0]
        yield bundle
