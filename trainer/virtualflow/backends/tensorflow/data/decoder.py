"""Applies a pipeline's deferred maps to the rows that a worker needs, on all of its cores."""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache, partial
from typing import Any

import numpy as np
import tensorflow as tf

from virtualflow.backends.tensorflow.data.deferred_maps import Split
from virtualflow.backends.tensorflow.data.map_functions import MapFunction, dense_specs
from virtualflow.backends.tensorflow.data.tf_obstacles import calls_python
from virtualflow.backends.tensorflow.internals import tf_data
from virtualflow.backends.tensorflow.internals.tf_context import function_config
from virtualflow.backends.tensorflow.step.functions.function import Function, trace_own
from virtualflow.backends.tensorflow.step.sums import HOST
from virtualflow.core import processor
from virtualflow.core.data.leaves import Leaves, checksum, cut, rows_of
from virtualflow.core.data.source import Batch
from virtualflow.core.mapping.mapping import node_examples
from virtualflow.core.streams import Stream


def _as_in_tf_data() -> bytes:
    """Returns settings without the graph rewrites that `tf.data` leaves out too.

    One of them would turn `x / 255` into a product, which has other bits.
    """
    config = tf.compat.v1.ConfigProto.FromString(function_config())
    rewrites = config.graph_options.rewrite_options
    rewrites.constant_folding = rewrites.layout_optimizer = rewrites.OFF
    return bytes(config.SerializeToString())


def _chained(maps: Sequence[MapFunction], seeds: tf.Tensor, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Applies the maps one after the other. `seeds` has a key, and then the states of each map's generators."""
    start = 1
    for function in maps:
        own = tf.gather(seeds, [0, *range(start, start := start + len(function.generators))])
        tensors = function(own, tensors)
    return list(tensors)


def _without_folders(leaf: np.ndarray | tf.Tensor) -> np.ndarray:
    """Strips the folders from paths, because workers may keep the same files in different places.

    Of a long string it keeps only the end, to be quick.
    """
    if isinstance(leaf, np.ndarray) and leaf.dtype != object:
        return leaf
    with tf.device(HOST):
        ends = tf.strings.substr(leaf, tf.maximum(tf.strings.length(leaf) - 256, 0), tf.fill(leaf.shape, 256))
    return np.array([text.rpartition(b"/")[2] for text in ends.numpy().flat], object)


def _row(decoded: Callable[[], Leaves], row: int) -> Leaves:
    return cut(decoded(), range(row, row + 1))


def _seeds_spec(maps: Sequence[MapFunction], *rows: None) -> tf.TensorSpec:
    return tf.TensorSpec([*rows, 1 + sum(len(function.generators) for function in maps), 2], tf.int64)


class Decoder:
    """Finishes the batches that were fetched from the base pipeline.

    A fetched batch is that pipeline's tensors, followed by the states that Keras's generators had before the batch.
    """

    def __init__(self, split: Split, ordered: Callable[[Leaves], Leaves], stream: Stream, virtual_nodes: int) -> None:
        """`ordered` takes the tensors of one of the pipeline's batches, and gives its leaves."""
        self._split = split
        self._ordered = ordered
        self._stream = stream
        self._virtual_nodes = virtual_nodes
        self._by_rows = bool(split.row_maps) and all(function.is_elementwise for function in split.batch_maps)
        self._generators = [generator for function in split.maps for generator in function.generators]
        self._row_draws, self._batch_draws = (
            np.array([[0, count] for function in maps for count in function.draws], np.int64).reshape(-1, 2)
            for maps in (split.row_maps, split.batch_maps)
        )
        # Python code that the script did not ask to run in parallel may not be fit for it.
        is_serial = calls_python([each.traced for each in split.maps if tf_data.kind_of(each.stage) == "Map"])
        self._threads = 1 if is_serial else processor.cores()
        self._pool = ThreadPoolExecutor(self._threads, "virtualflow-decode")
        self._running: list[Future[Leaves]] = []
        with tf.device(HOST):
            self._of_rows = self._trace_rows() if split.row_maps else None
            self._of_batch = None if self._by_rows or not split.batch_maps else self._trace_batch()

    def count(self, rows: int, is_kept: bool) -> np.ndarray:
        """Moves Keras's generators past a batch, and returns the states that they had."""
        states = np.array([generator.numpy() for generator in self._generators], np.int64).reshape(-1, 2)
        steps = np.concatenate([rows * self._row_draws, is_kept * self._batch_draws])
        for generator, state in zip(self._generators, states + steps, strict=True):
            generator.assign(state)
        return states

    def start(self, fetched: Leaves, pass_index: int, index: int, nodes: range) -> Callable[[], Batch]:
        """Begins to decode these nodes' rows, and returns a function that gives the batch."""
        *tensors, _ = fetched
        if not nodes:  # The batch is being replayed, and nobody needs its rows.
            return lambda: Batch(0, lambda node: [], lambda: 0)
        if not self._by_rows:
            whole = self.whole(fetched, pass_index, index)
            return lambda: Batch.whole(whole(), self._virtual_nodes)
        rows, seeds = rows_of(tensors), self._seeds(fetched, pass_index, index)
        parts = math.ceil(self._threads / len(nodes))
        spans = {node: node_examples(rows, self._virtual_nodes, node) for node in nodes}
        seconds: list[float] = []
        started = {node: self._start_rows(tensors, seeds, span, parts, seconds) for node, span in spans.items() if span}
        # No two workers decode the same rows otherwise, so they would not notice files that differ.
        common = index * 7919 % rows
        for node, span in spans.items():
            if common in span:
                of_common = partial(_row, started[node], common - span.start)
                break
        else:
            of_common = partial(_row, self._start_rows(tensors, seeds, range(common, common + 1), 1), 0)

        def of_node(node: int) -> Leaves:
            span = node_examples(rows, self._virtual_nodes, node)
            return self._ordered((started.get(node) or self._start_rows(tensors, seeds, span, self._threads))())

        def of_batch() -> int:
            return checksum([*map(_without_folders, tensors), *of_common()])

        return lambda: Batch(rows, of_node, of_batch, reading_seconds=lambda: sum(seconds) / self._threads)

    def whole(self, fetched: Leaves, pass_index: int, index: int) -> Callable[[], Leaves]:
        """Begins to decode all rows, and returns a function that waits for them."""
        *tensors, states = fetched
        seeds = self._seeds(fetched, pass_index, index) if self._of_rows else None
        rows = self._start_rows(tensors, seeds, range(len(seeds)), self._threads) if seeds is not None else None
        own = np.array([self._stream.at(pass_index, index, "batch").key(), *states[len(self._row_draws) :]], np.int64)

        def finish() -> Leaves:
            batch = rows() if rows else tensors
            return self._ordered(self._call(self._of_batch, own, *batch) if self._of_batch else batch)

        return self._submit(finish).result  # It is queued after its rows, so it waits only for work that has begun.

    def settle(self) -> None:
        wait(self._running)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _seeds(self, fetched: Leaves, pass_index: int, index: int) -> np.ndarray:
        """Returns a key and the generators' states for each row."""
        rows, states = rows_of(fetched[:-1]), fetched[-1][: len(self._row_draws)]
        keys = np.random.RandomState(self._stream.at(pass_index, index).key()).randint(
            0, 2**31 - 1, (rows, 1, 2), np.int64
        )
        return np.concatenate([keys, states + np.arange(rows)[:, None, None] * self._row_draws], 1)

    def _start_rows(
        self, tensors: Leaves, seeds: np.ndarray, rows: range, parts: int, seconds: list[float] | None = None
    ) -> Callable[[], Leaves]:
        """Begins to decode these rows in so many parts, each of which adds its time to `seconds`."""

        def decode(span: range) -> Leaves:
            assert self._of_rows
            started = time.perf_counter()
            decoded = self._call(self._of_rows, *cut([seeds, *tensors], span))
            if seconds is not None:
                seconds.append(time.perf_counter() - started)
            return decoded

        size = math.ceil(len(rows) / parts)
        futures = [self._submit(decode, rows[start : start + size]) for start in range(0, len(rows), size)]

        def joined() -> Leaves:
            results = [future.result() for future in futures]
            return results[0] if len(results) == 1 else list(map(np.concatenate, zip(*results, strict=True)))

        return cache(joined)

    def _submit(self, work: Callable[..., Leaves], *arguments: Any) -> Future[Leaves]:
        future = self._pool.submit(work, *arguments)
        self._running = [*(each for each in self._running if not each.done()), future]
        return future

    def _call(self, function: Function, *arrays: Any) -> Leaves:
        with tf.device(HOST):
            return [np.asarray(result) for result in function(*map(tf.convert_to_tensor, arrays))]

    def _trace_rows(self) -> Function:
        split = self._split
        raw, decoded = dense_specs(split.head) or [], dense_specs(split.row_maps[-1].stage) or []

        def of_row(row: Sequence[tf.Tensor]) -> list[tf.Tensor]:
            tensors = [
                tensor if spec.shape.is_fully_defined() else tf.io.parse_tensor(tensor, spec.dtype)
                for tensor, spec in zip(row[1:], raw, strict=True)
            ]
            return _chained(split.row_maps, row[0], tensors)

        def of_rows(*tensors: tf.Tensor) -> list[tf.Tensor]:
            batch = tf.map_fn(of_row, tensors, fn_output_signature=decoded, parallel_iterations=1)
            return _chained(split.batch_maps, tensors[0][0], batch) if self._by_rows else list(batch)

        specs = [tf.TensorSpec([None, *spec.shape[1:]], spec.dtype) for spec in dense_specs(split.base) or []]
        traced = trace_own(of_rows, [_seeds_spec(split.row_maps, None), *specs])
        return Function(traced, pure=True, config=_as_in_tf_data())

    def _trace_batch(self) -> Function:
        maps = self._split.batch_maps
        specs = [_seeds_spec(maps), *(dense_specs(tf_data.inputs_of(maps[0].stage)[0]) or [])]
        traced = trace_own(lambda seeds, *tensors: _chained(maps, seeds, tensors), specs)
        return Function(traced, pure=True, config=_as_in_tf_data())
