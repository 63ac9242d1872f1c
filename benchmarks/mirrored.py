"""Trains with a custom loop under MultiWorkerMirroredStrategy, whose `model.fit` does not work in Keras 3.

With `xla` the optimizer's update is compiled. The strategy does not allow that for variables in its scope, so then
they stay outside it, and it only adds up the gradients. With `xla="all"` the gradients are compiled too. With `buckets`
the strategy only connects the workers.
"""

import contextlib
import itertools
from argparse import Namespace
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal, NoReturn

import keras
import tensorflow as tf

from benchmarks import workloads
from benchmarks.turns import Turns

Step = Callable[[tf.Tensor, tf.Tensor], None]
Xla = bool | Literal["all"]

BUCKET_ELEMENTS = 1 << 16
_instances = itertools.count(10**6)


def train(options: Namespace, slot: int) -> None:
    strategy, workers = tf.distribute.MultiWorkerMirroredStrategy(), len(options.ports)

    @cache
    def workload(in_scope: bool) -> workloads.Workload:
        keras.utils.set_random_seed(0)
        with strategy.scope() if in_scope else contextlib.nullcontext():
            work = workloads.load(options.workload)
            work.model.optimizer.build(work.model.trainable_weights)
        return work

    def step_in(accumulate: int, xla: Xla, buckets: bool) -> Step:
        work = workload(in_scope=not (xla or buckets))
        own, update = gradients_of(work, accumulate, xla), update_of(work.model, xla)

        def step(x: tf.Tensor, y: tf.Tensor) -> None:
            if buckets:
                update(in_buckets(own(x, y), workers))
            elif xla:
                update(strategy.run(lambda: tf.distribute.get_replica_context().all_reduce("SUM", own(x, y))))
            else:
                strategy.run(lambda: work.model.optimizer.apply(own(x, y), work.model.trainable_weights))

        return tf.function(step)

    take_turns(options.folder, slot, step_in, shares(workload(in_scope=False), slot, workers))


def take_turns(folder: Path, slot: int, step_in: Callable[..., Step], batches: list[tuple[Any, Any]]) -> NoReturn:
    """Trains on all batches in each turn, with the step that `step_in` has made for that turn's setting.

    A setting's first turn only warms it up, so it is cut short.
    """
    turns, step_in = Turns(folder, slot, len(batches)), cache(step_in)
    while True:
        step = step_in(**turns.begin())
        for x, y in batches if step.experimental_get_tracing_count() else batches[:2]:
            step(x, y)
        turns.end()


def gradients_of(work: workloads.Workload, accumulate: int, xla: Xla) -> Callable[[tf.Tensor, tf.Tensor], list[Any]]:
    """Returns a function that computes the gradients of a worker's part of a batch."""
    function = partial(accumulated, work, accumulate)
    return tf.function(function, jit_compile=True) if xla == "all" else function


def update_of(model: keras.Model, xla: Xla) -> Callable[[list[Any]], None]:
    """Returns a function that applies gradients. An embedding's stay rows, unless XLA needs them dense."""

    def update(gradients: list[Any]) -> None:
        model.optimizer.apply_gradients(zip(gradients, model.trainable_weights, strict=True))

    compiled = tf.function(update, jit_compile=True)
    return (lambda gradients: compiled(list(map(tf.convert_to_tensor, gradients)))) if xla else update


def in_buckets(gradients: list[Any], workers: int) -> list[tf.Tensor]:
    """Sums the gradients over all workers. No bucket waits for another, so each overlaps the backward pass."""

    def collective(operation: Any, tensor: tf.Tensor, **options: str) -> tf.Tensor:
        keys = {"group_size": workers, "group_key": 1000, "instance_key": next(_instances), "ordering_token": []}
        return operation(input=tensor, **keys, **options)

    def add_up(bucket: list[int]) -> None:
        vector = tf.concat([tf.reshape(gradients[index], [-1]) for index in bucket], 0)
        total = collective(tf.raw_ops.CollectiveReduceV2, vector, merge_op="Add", final_op="Id")
        pieces = tf.split(total, [gradients[index].shape.num_elements() for index in bucket])
        totals.update({i: tf.reshape(piece, gradients[i].shape) for i, piece in zip(bucket, pieces, strict=True)})

    totals: dict[int, tf.Tensor] = {}
    small: list[int] = []
    for index, gradient in reversed(list(enumerate(gradients))):
        if isinstance(gradient, tf.IndexedSlices):
            rows = (collective(tf.raw_ops.CollectiveGatherV2, part) for part in (gradient.values, gradient.indices))
            totals[index] = tf.IndexedSlices(*rows, gradient.dense_shape)
        elif gradient.shape.num_elements() >= BUCKET_ELEMENTS:
            add_up([index])
        else:
            small.append(index)
            if sum(gradients[each].shape.num_elements() for each in small) >= BUCKET_ELEMENTS:
                add_up(small)
                small = []
    if small:
        add_up(small)
    return [totals[index] for index in range(len(gradients))]


def shares(work: workloads.Workload, rank: int, workers: int) -> list[tuple[tf.Tensor, tf.Tensor]]:
    """Returns one worker's part of each batch."""
    pieces = [tf.split(array, len(array) // work.batch_size * workers)[rank::workers] for array in (work.x, work.y)]
    return list(zip(*pieces, strict=True))


def accumulated(work: workloads.Workload, count: int, x: tf.Tensor, y: tf.Tensor) -> list[Any]:
    """Computes the gradients of a worker's part of a batch, added up over `count` slices."""

    def of_slice(x: tf.Tensor, y: tf.Tensor) -> list[Any]:
        with tf.GradientTape() as tape:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(y, work.model(x, training=True))
            loss = tf.reduce_sum(losses) / work.batch_size
        return tape.gradient(loss, work.model.trainable_weights)

    slices = zip(tf.split(x, count), tf.split(y, count), strict=True)
    return [_added(parts) for parts in zip(*(of_slice(*piece) for piece in slices), strict=True)]


def _added(parts: tuple[Any, ...]) -> Any:
    if not isinstance(parts[0], tf.IndexedSlices):
        return tf.add_n(parts)
    values, indices = tf.concat([p.values for p in parts], 0), tf.concat([p.indices for p in parts], 0)
    return tf.IndexedSlices(values, indices, parts[0].dense_shape)
