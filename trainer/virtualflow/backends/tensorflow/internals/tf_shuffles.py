"""Exposes the one thing that a `tf.data` shuffle keeps from pass to pass, the generator of each pass's seed.

TensorFlow hides it, and an iterator's state has it only while that shuffle still has elements to give.
"""

import functools
from typing import Any

import tensorflow as tf

from virtualflow.backends.tensorflow.internals.tf_data import DATA_DEVICE, iterator_state, restore_iterator
from virtualflow.core.internals.attributes import attach, attached

_TensorProto = type(tf.make_tensor_proto(0))
_VARIANT_VAL_TAG = bytes([15 << 3 | 2])
_shuffle = tf.data.Dataset.shuffle


class ShuffleSeeds:
    """The seed generator of one shuffle, which is read and set through the iterator of a second, tiny shuffle.

    Assumes that a shuffle's iterator saves its generator's present count, and sets that count when it is restored.
    """

    def __init__(self, shuffled: tf.data.Dataset) -> None:
        self._seeds = {"seed": shuffled._seed, "seed2": shuffled._seed2}
        self.reshuffles = bool(shuffled._reshuffle_each_iteration)
        self._buffer_size = shuffled._buffer_size
        self._handle, self._deleter = tf.raw_ops.AnonymousSeedGenerator(**self._seeds, reshuffle=self.reshuffles)
        options = tf.data.Options()
        options.experimental_warm_start = False
        self._window = iter(self._shuffle(tf.data.Dataset.range(1), 1).with_options(options))
        self.load(0)  # Making the window has taken the seed of the first pass.

    def save(self) -> int:
        """Returns how many numbers the generator has given."""
        _, entry = self._state()
        return int(_numbers(entry)[0])

    def load(self, count: int) -> None:
        state, entry = self._state()
        with tf.device(DATA_DEVICE):
            packed = tf.raw_ops.CompressElement(components=[tf.constant(count, tf.int64), *_numbers(entry)[1:]])
            entry.tensors[0].CopyFrom(_opened(packed))
        restore_iterator(self._window, state.SerializeToString())

    def _state(self) -> tuple[Any, Any]:
        """Returns the tiny iterator's state, and the shuffle's own entry in it."""
        with tf.device(DATA_DEVICE):
            state = _opened(tf.io.parse_tensor(iterator_state(self._window), tf.variant))
        [entry] = [each for each in state.variant_val if b"::Shuffle@@epoch_num_random_samples@@" in each.metadata]
        return state, entry

    def applied_to(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        """Applies the same shuffle to another dataset. A pass over either counts for both."""
        return self._shuffle(dataset, self._buffer_size)

    def _shuffle(self, dataset: tf.data.Dataset, buffer_size: Any) -> tf.data.Dataset:
        variant = tf.raw_ops.ShuffleDatasetV3(
            input_dataset=tf.data.experimental.to_variant(dataset),
            buffer_size=buffer_size,
            seed_generator=self._handle,
            reshuffle_each_iteration=self.reshuffles,
            **self._seeds,
            **dataset._flat_structure,
        )
        return tf.data.experimental.from_variant(variant, dataset.element_spec)


def _opened(variants: tf.Tensor) -> Any:
    """Returns the variants as a `TensorProto` with `variant_val`.

    A serialized variant is its length followed by its bytes, which is also how that field is encoded.
    """
    proto = _TensorProto(dtype=tf.variant.as_datatype_enum, tensor_shape=variants.shape.as_proto())
    for variant in tf.unstack(variants) if variants.shape.rank else [variants]:
        content = _TensorProto.FromString(tf.io.serialize_tensor(variant).numpy()).tensor_content
        proto.MergeFromString(_VARIANT_VAL_TAG + content)
    return proto


def _numbers(entry: Any) -> list[tf.Tensor]:
    """Unpacks an entry. Assumes that it holds one integer for each name in its metadata."""
    count = entry.metadata.count(b"@@")
    with tf.device(DATA_DEVICE):
        packed = tf.io.parse_tensor(entry.tensors[0].SerializeToString(), tf.variant)
        types = {"output_types": [tf.int64] * count, "output_shapes": [[]] * count}
        return list(tf.raw_ops.UncompressElement(compressed=packed, **types))


def expose_shuffle_seeds() -> None:
    """Makes `seeds_of` work for every later shuffle that is made outside a trace. The order does not change."""

    @functools.wraps(_shuffle)
    def shuffle(self: tf.data.Dataset, *arguments: Any, **options: Any) -> tf.data.Dataset:
        shuffled = _shuffle(self, *arguments, **options)
        if tf.executing_eagerly():
            with tf.device(DATA_DEVICE):
                attach(shuffled, "seeds", seeds := ShuffleSeeds(shuffled))
                shuffled._variant_tensor_attr = tf.data.experimental.to_variant(seeds.applied_to(self))
        return shuffled

    tf.data.Dataset.shuffle = shuffle


def seeds_of(dataset: tf.data.Dataset) -> ShuffleSeeds | None:
    seeds: ShuffleSeeds | None = attached(dataset, "seeds")
    return seeds
