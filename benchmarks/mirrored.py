"""Trains with a custom loop under MultiWorkerMirroredStrategy, whose `model.fit` does not work in Keras 3.

With --xla the optimizer's update is compiled. The strategy does not allow that for variables in its scope, so then
they stay outside it, and it only adds up the gradients. With --buckets it only connects the workers.
"""

import contextlib
import itertools
from argparse import Namespace
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from benchmarks import workloads
from benchmarks.turns import Turns

BUCKET_ELEMENTS = 1 << 16
_instances = itertools.count(10**6)


def train(options: Namespace, slot: int) -> None:
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    keras.utils.set_random_seed(0)
    with contextlib.nullcontext() if options.xla or options.buckets else strategy.scope():
        work = workloads.load(options.workload)
        model, weights = work.model, work.model.trainable_weights
        model.optimizer.build(weights)
    own = partial(accumulated, work, options.accumulate)
    update = tf.function(lambda gradients: model.optimizer.apply(gradients, weights), jit_compile=options.xla)

    @tf.function
    def step(x: tf.Tensor, y: tf.Tensor) -> None:
        if options.buckets:
            update(in_buckets(own(x, y), len(options.ports)))
        elif options.xla:
            total = strategy.run(lambda: tf.distribute.get_replica_context().all_reduce("SUM", own(x, y)))
            update([tf.convert_to_tensor(gradient) for gradient in total])
        else:
            strategy.run(lambda: model.optimizer.apply(own(x, y), weights))

    batches = shares(work, slot, len(options.ports))
    turns = Turns(options.folder, slot, len(batches))
    while True:
        turns.begin()
        for x, y in batches:
            step(x, y)
        turns.end()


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
            totals[index] = tf.convert_to_tensor(tf.IndexedSlices(*rows, gradient.dense_shape))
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

    def gradients_of(x: tf.Tensor, y: tf.Tensor) -> list[Any]:
        with tf.GradientTape() as tape:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(y, work.model(x, training=True))
            loss = tf.reduce_sum(losses) / work.batch_size
        return tape.gradient(loss, work.model.trainable_weights)

    slices = zip(tf.split(x, count), tf.split(y, count), strict=True)
    return [_added(parts) for parts in zip(*(gradients_of(*piece) for piece in slices), strict=True)]


def _added(parts: tuple[Any, ...]) -> Any:
    if not isinstance(parts[0], tf.IndexedSlices):
        return tf.add_n(parts)
    values, indices = tf.concat([p.values for p in parts], 0), tf.concat([p.indices for p in parts], 0)
    return tf.IndexedSlices(values, indices, parts[0].dense_shape)
