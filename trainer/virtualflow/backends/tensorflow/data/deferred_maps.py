"""Takes the maps out of the end of a `tf.data` pipeline, so that a worker applies them to its own rows alone.

A map gives one element for each that it takes, so it can be deferred until after a shuffle, a repeat or a batch. What
is left is the base pipeline. It gives batches of undecoded rows, and every worker reads all of those.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import tensorflow as tf

from virtualflow.backends.tensorflow.data.map_functions import MapFunction, dense_specs, detached
from virtualflow.backends.tensorflow.internals import tf_data
from virtualflow.backends.tensorflow.internals.tf_shuffles import seeds_of

_MAPS = "Map", "ParallelMap"
_BATCHES = "Batch", "ParallelBatch"
_REAPPLIED: dict[str, Callable[[tf.data.Dataset, tf.data.Dataset], tf.data.Dataset]] = {
    "Shuffle": lambda stage, source: seeds_of(stage).applied_to(source),  # type: ignore[union-attr]
    "Repeat": lambda stage, source: source.repeat(tf_data.count_of(stage)),
    "Take": lambda stage, source: source.take(tf_data.count_of(stage)),
    "Skip": lambda stage, source: source.skip(tf_data.count_of(stage)),
    "Prefetch": lambda stage, source: source.prefetch(tf_data.buffer_size(stage)),
    "Options": lambda stage, source: source.with_options(stage.options()),
}
_REORDERING = {"Shuffle", "Take", "Skip"}


@dataclass
class Split:
    """A pipeline as its base and its deferred maps, of which some apply to single rows and some to batches."""

    head: tf.data.Dataset
    """The start of the script's pipeline, which stays as it is."""
    base: tf.data.Dataset
    """The head, followed by the rest of the pipeline without the deferred maps."""
    row_maps: list[MapFunction]
    batch_maps: list[MapFunction]
    full_batch: int | None = None
    """The batch size, if the base pipeline keeps short batches that the script's pipeline drops.

    Otherwise it is None.
    """

    @property
    def maps(self) -> list[MapFunction]:
        return self.row_maps + self.batch_maps


def split(dataset: tf.data.Dataset, staying: Collection[tf.data.Dataset] = ()) -> Split:
    """Defers the maps for which that pays. Those in `staying` are not moved, nor is any before them."""
    tail = _movable_tail(dataset, staying)
    batch_at = next((place for place, (stage, _) in enumerate(tail) if tf_data.kind_of(stage) in _BATCHES), 0)
    by_rows = all(function.is_elementwise for _, function in tail[batch_at:] if function)
    gains = [
        bool(function and (function.is_random or (by_rows and place < batch_at and not function.is_light)))
        for place, (_, function) in enumerate(tail)
    ]
    if not any(gains):
        return Split(dataset, dataset, [], [])
    first = gains.index(True)
    [head] = tf_data.inputs_of(tail[first][0])
    result = Split(head, head, [], [])
    for place, (stage, function) in enumerate(tail[first:], first):
        kind = tf_data.kind_of(stage)
        if function:
            (result.row_maps if place < batch_at else result.batch_maps).append(function)
            # TensorFlow would fuse a shuffle with a repeat that now follows it, and count its passes otherwise.
            result.base = result.base.take(2**62)
        elif kind in _BATCHES:
            size, drops = tf_data.batching(stage)
            # The rows of a dropped batch still move Keras's generators on, so they must be counted.
            result.full_batch = size if drops and any(each.generators for each in result.row_maps) else None
            result.base = _stackable(result.base).batch(size, drops and not result.full_batch)
        else:
            result.base = _REAPPLIED[kind](stage, result.base)
    return result


def _movable_tail(
    dataset: tf.data.Dataset, staying: Collection[tf.data.Dataset]
) -> list[tuple[tf.data.Dataset, MapFunction | None]]:
    """Returns the last stages among which maps can be moved, in the pipeline's order, each with its map function."""
    tail: list[tuple[tf.data.Dataset, MapFunction | None]] = []
    used = [id(v) for stage in tf_data.stages_in(dataset) for f in tf_data.functions_of(stage) for v in f.variables]
    stage, passed = dataset, set[str]()
    while True:
        kind, function = tf_data.kind_of(stage), None
        if kind in _MAPS:
            function = None if stage in staying else detached(stage)
            if not function:
                return tail
            if function.generators and (
                passed & _REORDERING or any(used.count(id(g)) > 1 for g in function.generators)
            ):
                return tail
        elif kind in _BATCHES:
            if passed.intersection(_BATCHES):
                return tail
        elif kind not in _REAPPLIED or (kind == "Shuffle" and not seeds_of(stage)):
            return tail
        tail.insert(0, (stage, function))
        passed.add(kind)
        [stage] = tf_data.inputs_of(stage)


def _stackable(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Serializes the tensors whose shapes may differ from row to row, so that undecoded rows can be batched."""

    def leaf(tensor: tf.Tensor | None) -> tf.Tensor | None:
        return tensor if tensor is None or tensor.shape.is_fully_defined() else tf.io.serialize_tensor(tensor)

    if all(spec.shape.is_fully_defined() for spec in dense_specs(dataset) or ()):
        return dataset
    return dataset.map(lambda *parts: [leaf(each) for each in tf.nest.flatten(parts) if each is not None])
