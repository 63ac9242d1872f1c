"""Turns the batches that a script's own code makes into leaves that a Keras model can be given."""

from typing import Any

import keras
import tensorflow as tf

from virtualflow.backends.tensorflow.step.batch import Layout, is_composite, leaves_of, spec_of, standard
from virtualflow.core.data.leaves import Leaves
from virtualflow.core.data.reader import Converter


class KerasConverter(Converter):
    """Converts types as Keras does, and keeps sparse and ragged tensors as they are."""

    specs: list[tf.TypeSpec]
    """The types of the leaves that the reader fetches."""

    def leaves(self, nested: Any) -> Leaves:
        self._nesting = Layout.of(keras.tree.lists_to_tuples(nested), lambda leaf: leaf).nesting
        return [leaf if is_composite(leaf) else leaf.copy() for leaf in map(standard, leaves_of(nested))]

    def layout(self, first: Leaves, second: Leaves | None) -> Layout:
        """Lets an axis vary from batch to batch if it differs between the first two, as Keras does."""
        pairs = zip(first, second or first, strict=True)
        self.specs = [spec_of(one).most_specific_common_supertype([spec_of(other)]) for one, other in pairs]
        return Layout(self._nesting, self.specs)

    def from_dense(self, arrays: list[Any]) -> Leaves:
        return list(tf.nest.pack_sequence_as(self.specs, arrays, expand_composites=True))
