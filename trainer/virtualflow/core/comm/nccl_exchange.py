"""The exchange on NCCL: a few large transfers, then a small one that carries the words and proves them whole.

All members must make NCCL's calls in one order, whenever their vectors are ready. So the order follows from the waves
alone: each call carries the first round of the next bucket, the second round of the one before, and so on. A call runs
on NCCL's stream while TensorFlow's computes, and is waited for only before the next.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import tensorflow as tf

from virtualflow.backends.tensorflow.step.sums import constant, joined, span
from virtualflow.core.comm.exchange import Exchange, MemberWords
from virtualflow.core.comm.flow import ALIGNMENT, Flow, Slice
from virtualflow.core.comm.nccl import NcclEngine
from virtualflow.core.mapping.routes import Transfer
from virtualflow.core.task import Overlap

CHUNK_ELEMENTS = 1 << 25
"""The host waits for each transfer, so there are few. A bucket's copies take GPU memory, so they are not larger."""


@dataclass
class _Chunk:
    flow: Flow
    sends: dict[int, list[tuple[Transfer, Slice]]]
    """By round."""
    round: int = 0
    """The next."""


@dataclass
class _Progress:
    """Of one sum."""

    offered: dict[int, dict[int, tf.Tensor]] = field(default_factory=lambda: defaultdict(dict))
    """By place, and then by block."""
    buckets: int = 0
    """How many are on their way."""
    bundles: list[tuple[dict[int, int], list[Callable[[], tf.Tensor]]]] = field(default_factory=list)
    """The lengths of each one's vectors by place, and what returns the total of each of its buckets."""
    chunks: list[_Chunk] = field(default_factory=list)
    deliveries: list[Callable[[tf.Tensor], None]] = field(default_factory=list)
    """For what the call under way receives."""


class NcclExchange(Exchange):
    _engine: NcclEngine
    _check_width = ALIGNMENT  # So that the answer is read as NCCL left it, with no kernel to cut it.
    _progress: _Progress | None = None

    @property
    def _chunk_elements(self) -> int:
        return CHUNK_ELEMENTS

    def offer(self, overlap: Overlap, block: int, vectors: dict[int, tf.Tensor]) -> None:
        progress = self._progress = self._progress or _Progress()
        for place, vector in vectors.items():
            progress.offered[place][block] = vector
        for bucket in overlap.buckets[progress.buckets :]:
            if any(len(progress.offered[place]) < self.block_count for place in bucket):
                return
            self._send(progress, {place: [v for _, v in sorted(progress.offered[place].items())] for place in bucket})

    def _sum_dense(
        self, columns: Sequence[Sequence[tf.Tensor]], words: Sequence[int], overlap: Overlap
    ) -> tuple[list[tf.Tensor], MemberWords]:
        progress, self._progress = self._progress or _Progress(), None
        rest = sorted(set(range(len(columns))).difference(*overlap.buckets))
        for bucket in [*overlap.buckets, rest][progress.buckets :]:
            self._send(progress, {place: columns[place] for place in bucket})
        totals: dict[int, tf.Tensor] = {}
        with tf.device(self._engine.device):
            while progress.chunks or progress.deliveries:
                self._call(progress)
            self._engine.wait()
            for lengths, chunks in progress.bundles:
                vectors = _split(joined([total() for total in chunks]), list(lengths.values()))
                totals |= zip(lengths, vectors, strict=True)
        return [totals[place] for place in range(len(columns))], self._engine.confirm(words)

    def _confirm(self) -> None:
        self._engine.confirm()

    def _send(self, progress: _Progress, bucket: Mapping[int, Sequence[tf.Tensor]]) -> None:
        progress.buckets += 1
        with tf.device(self._engine.device):
            for places in _bundles({place: partials[0] for place, partials in bucket.items()}):
                partials = list(map(joined, zip(*(bucket[place] for place in places), strict=True)))
                chunks = [
                    self._send_chunk(progress, [span(vector, *chunk) for vector in partials])
                    for chunk in self._chunks(partials[0].shape[0])
                ]
                progress.bundles.append(({place: bucket[place][0].shape[0] for place in places}, chunks))

    def _send_chunk(self, progress: _Progress, partials: list[tf.Tensor]) -> Callable[[], tf.Tensor]:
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
        """Waits for the last call, and starts the next round of every bucket."""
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


def _bundles(vectors: Mapping[int, tf.Tensor]) -> Iterator[list[int]]:
    """The places of vectors that travel together: of one type, and no more than a bucket."""
    for dtype in dict.fromkeys(vector.dtype for vector in vectors.values()):
        bundle: list[int] = []
        length = 0
        for place in (place for place, vector in vectors.items() if vector.dtype == dtype):
            if bundle and length + vectors[place].shape[0] > CHUNK_ELEMENTS:
                yield bundle
                bundle, length = [], 0
            bundle.append(place)
            length += vectors[place].shape[0]
        yield bundle


def _split(vector: tf.Tensor, lengths: list[int]) -> list[tf.Tensor]:
    if len(lengths) == 1:
        return [vector]
    return list(tf.raw_ops.SplitV(value=vector, size_splits=constant(*lengths), axis=0, num_split=len(lengths)))
