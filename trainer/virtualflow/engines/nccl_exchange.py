"""The exchange on NCCL: a few large transfers, then a small one that carries the words and proves them whole."""

from collections.abc import Iterator, Sequence

import tensorflow as tf

from virtualflow.engines.all_reduce import ALIGNMENT, MemberWords
from virtualflow.engines.exchange import Exchange
from virtualflow.engines.nccl import NcclEngine
from virtualflow.step.sums import constant, joined

BUCKET_ELEMENTS = 1 << 25
"""The host waits for each transfer, so there are few. A bucket's copies take GPU memory, so they are not larger."""


class NcclExchange(Exchange):
    _engine: NcclEngine
    _check_width = ALIGNMENT  # So that the answer is read as NCCL left it, with no kernel to cut it.

    @property
    def _bucket_elements(self) -> int:
        return BUCKET_ELEMENTS

    def _sum_dense(
        self, columns: Sequence[Sequence[tf.Tensor]], words: Sequence[int]
    ) -> tuple[list[tf.Tensor], MemberWords]:
        totals: dict[int, tf.Tensor] = {}
        with tf.device(self._engine.device):
            for indexes in _bundles([column[0] for column in columns]):
                total, _ = self._sum_vectors(list(map(joined, zip(*(columns[i] for i in indexes), strict=True))), ())
                totals |= zip(indexes, _split(total, [columns[i][0].shape[0] for i in indexes]), strict=True)
        return [totals[index] for index in range(len(columns))], self._engine.confirm(words)

    def _confirm(self) -> None:
        self._engine.confirm()


def _bundles(vectors: Sequence[tf.Tensor]) -> Iterator[list[int]]:
    """The indexes of vectors that travel together: of one type, and no more than a bucket."""
    for dtype in dict.fromkeys(vector.dtype for vector in vectors):
        bundle: list[int] = []
        length = 0
        for index in (index for index, vector in enumerate(vectors) if vector.dtype == dtype):
            if bundle and length + vectors[index].shape[0] > BUCKET_ELEMENTS:
                yield bundle
                bundle, length = [], 0
            bundle.append(index)
            length += vectors[index].shape[0]
        yield bundle


def _split(vector: tf.Tensor, lengths: list[int]) -> list[tf.Tensor]:
    if len(lengths) == 1:
        return [vector]
    return list(tf.raw_ops.SplitV(value=vector, size_splits=constant(*lengths), axis=0, num_split=len(lengths)))
