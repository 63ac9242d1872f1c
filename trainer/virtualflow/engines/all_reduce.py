"""Three all-reduce algorithms for one bucket. The first two add in the fixed order of `plan.tree`, so they are exact.

Each takes this worker's partial sums, one for each block (a whole subtree of virtual nodes) that it holds, and some
words (small integers, such as a vote to stop). It returns the total in pieces, and every member's words.
For W workers that hold one block each, a bucket of N bytes costs each:

    gather    (W - 1) N      in one round trip
    scatter   2 N (W - 1)/W  as a ring does, in two
    reduce    2 N (W - 1)/W  the engine's own all-reduce, in an order of its choosing
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import numpy as np
import tensorflow as tf

from virtualflow.engines.engine import Engine
from virtualflow.plan.mapping import Mapping
from virtualflow.plan.tree import blocks, fold
from virtualflow.step.sums import Rows, add, constant, joined, span

ALIGNMENT = 16
"""TensorFlow cuts a tensor without copying it at multiples of this many elements."""

T = TypeVar("T")
MemberWords = list[list[int]]
"""Each member's words, by rank."""
BucketTotal = tuple[list[tf.Tensor], MemberWords]


def padded(items: Sequence[T], count: int) -> list[T]:
    """All members must send the same shape, so one with fewer blocks repeats its last."""
    return [*items, *[items[-1]] * (count - len(items))]


class AllReduce:
    def __init__(self, engine: Engine, mapping: Mapping, rank: int) -> None:
        self._engine = engine
        self._rank = rank
        self._size = len(mapping.counts)
        self._virtual_nodes = mapping.virtual_nodes
        self.blocks = [blocks(mapping.nodes(member), self._virtual_nodes) for member in range(self._size)]
        self.depth = mapping.depth
        self._has_gpus = bool(tf.config.get_visible_devices("GPU"))

    def at_engine(self) -> AbstractContextManager[object]:
        """Surrounds what only cuts and joins. Sums stay on the worker's own device, which has its own rounding."""
        return tf.device(self._engine.device) if self._has_gpus else nullcontext()

    def gather(self, bucket: list[tf.Tensor], words: Sequence[int]) -> BucketTotal:
        """Everyone gets all partial sums, and finishes the whole tree."""
        rows, all_words = self._all_gather(padded(bucket, self.depth), words)
        return [self.finish_tree([_cut(row, self.depth) for row in rows])], all_words

    def scatter(self, bucket: list[tf.Tensor], words: Sequence[int]) -> BucketTotal:
        """Each member gets all partial sums of one slice, finishes the tree for it, and shares the result."""
        grids = [tf.raw_ops.Reshape(tensor=_divisible(p, self._size), shape=constant(self._size, -1)) for p in bucket]
        with self.at_engine():
            rows = self._engine.all_to_all(joined(padded(grids, self.depth), axis=1))
        slices, all_words = self._all_gather([self.finish_tree([_cut(row, self.depth) for row in rows])], words)
        return _trimmed(slices, bucket[0].shape[0]), all_words

    def reduce(self, bucket: list[tf.Tensor], words: Sequence[int]) -> BucketTotal:
        """Each member writes its words into its own slot of a tail of zeros, so that the sum also gathers them."""
        [vector] = bucket
        if not words:
            return [self._engine.all_reduce(vector)], []
        places = np.zeros([self._size, len(words)], np.float32)
        places[self._rank] = words
        with self.at_engine():
            total = self._engine.all_reduce(joined([vector, places.ravel()]))
            all_words = np.asarray(span(total, vector.shape[0], places.size)).reshape(places.shape)
            return [span(total, 0, vector.shape[0])], all_words.astype(int).tolist()

    def finish_tree(self, partials: Sequence[Sequence[tf.Tensor | Rows]]) -> tf.Tensor | Rows:
        """Takes each member's partial sums, with any padding."""
        members = zip(self.blocks, partials, strict=True)
        sums = (pair for held, row in members for pair in zip(held, row, strict=False))
        [(_, total)] = fold(sums, self._virtual_nodes, add)
        return total

    def _all_gather(self, vectors: list[tf.Tensor], words: Sequence[int]) -> BucketTotal:
        with self.at_engine():
            if not words:
                return self._engine.all_gather(joined(vectors)), []
            length = sum(vector.shape[0] for vector in vectors)
            tail = np.zeros(len(words) + -(length + len(words)) % ALIGNMENT, np.float32)
            tail[: len(words)] = words
            rows = self._engine.all_gather(joined([*vectors, tail]))
            all_words = [np.asarray(span(row, length, len(words))).astype(int).tolist() for row in rows]
            return [span(row, 0, length) for row in rows], all_words


def _cut(vector: tf.Tensor, parts: int) -> list[tf.Tensor]:
    width = vector.shape[0] // parts
    return [span(vector, part * width, width) for part in range(parts)]


def _divisible(vector: tf.Tensor, parts: int) -> tf.Tensor:
    spare = -vector.shape[0] % (parts * ALIGNMENT)
    return tf.raw_ops.Pad(input=vector, paddings=[[0, spare]]) if spare else vector


def _trimmed(slices: list[tf.Tensor], length: int) -> list[tf.Tensor]:
    width = slices[0].shape[0]
    starts = range(0, length, width)
    return [span(piece, 0, min(width, length - start)) for piece, start in zip(slices, starts, strict=False)]
