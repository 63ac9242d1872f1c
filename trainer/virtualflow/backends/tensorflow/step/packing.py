"""Packing a node's many tensors into the few vectors that a group adds up. Each holds one type, of one stage.

The layout follows from the shapes alone, so all members agree on it, whatever their devices.
"""

import math
from collections.abc import Container, Iterator, Sequence
from typing import Any

import tensorflow as tf

from virtualflow.backends.tensorflow.step.stages import Stages
from virtualflow.backends.tensorflow.step.sums import Sums
from virtualflow.core.buckets import lay_out
from virtualflow.core.summands import Rows
from virtualflow.core.task import Buckets


def _carrier(dtype: tf.DType) -> tf.DType:
    if dtype == tf.float64:
        return dtype
    return tf.float32 if dtype.is_floating else tf.int64


class Packing:
    """Where each of a virtual node's tensors lies among the vectors, and which vectors make up each gradient bucket."""

    def __init__(self, tensors: Sequence[tf.Tensor | Rows], stages: Stages, homes: Sequence[int]) -> None:
        """`homes` holds the stage of each gradient. They come last, and other tensors belong to the first stage."""
        gradients = range(len(tensors) - len(homes), len(tensors))
        self._count = len(tensors)
        self.first_gradient = gradients.start
        self._stages = stages
        homes = [0] * (len(tensors) - len(homes)) + list(homes)
        self._tables = [index for index, tensor in enumerate(tensors) if isinstance(tensor, Rows)]
        dense = {index: tensor for index, tensor in enumerate(tensors) if not isinstance(tensor, Rows)}
        self._shapes = {index: tensor.shape.as_list() for index, tensor in dense.items()}
        self._dtypes = {index: tensor.dtype for index, tensor in dense.items()}
        self._sizes = {index: math.prod(shape) for index, shape in self._shapes.items()}
        kinds = {index: (_carrier(dtype), homes[index]) for index, dtype in self._dtypes.items()}
        vectors, self.members, self.buckets = lay_out(self._sizes, kinds, gradients, (tf.float32, 0))
        self._row_kinds = [type(tensors[index]) for index in self._tables]
        self._homes = [home for _, home in vectors] + [homes[index] for index in self._tables]
        self.specs: list[Any] = [
            tf.TensorSpec([sum(self._sizes[index] for index in members) if members else 1], dtype)
            for (dtype, _), members in zip(vectors, self.members, strict=True)
        ]
        for index, kind in zip(self._tables, self._row_kinds, strict=True):
            self.specs.append(kind(*(tf.TensorSpec([None, *part.shape[1:]], part.dtype) for part in tensors[index])))

    def pack(self, tensors: Sequence[Any], unready: Container[int] = ()) -> list[Any]:
        """Returns the vectors. One that holds an `unready` tensor stays a list of its members, for `vector` to join."""
        vectors = [
            [tensors[index] for index in members]
            if any(index in unready for index in members)
            else self.vector(place, [tensors[index] for index in members])
            for place, members in enumerate(self.members)
        ]
        return vectors + [tensors[index] for index in self._tables]

    def vector(self, place: int, members: Sequence[tf.Tensor]) -> tf.Tensor:
        with self._stages.on(self._homes[place]):
            return tf.concat(
                [tf.reshape(tf.cast(each, self.specs[place].dtype), [-1]) for each in members] or [[0.0]], 0
            )

    def long_buckets(self, least: int) -> Buckets:
        """Merges the buckets until each has at least so many elements, and half as many are left for the end."""
        buckets: list[list[int]] = [[]]
        left, filled = sum(self._sizes.values()), 0
        for bucket in self.buckets:
            buckets[-1] += bucket
            filled += sum(self.specs[place].shape[0] for place in bucket)
            if filled >= least and left - filled >= least // 2:
                buckets.append([])
                left, filled = left - filled, 0
        return buckets[:-1]

    def nest(self, flat: list[tf.Tensor]) -> Sums:
        """Makes `Rows` again of what a traced function has flattened."""
        vectors = len(self.members)
        tables = zip(self._row_kinds, flat[vectors::2], flat[vectors + 1 :: 2], strict=True)
        return [*flat[:vectors], *(kind(indexes, values) for kind, indexes, values in tables)]

    def unpack(self, sums: Sequence[tf.Tensor | Rows]) -> list[tf.Tensor | Rows]:
        tensors = dict(zip(self._tables, sums[len(self.members) :], strict=True))
        for members, vector, home in zip(self.members, sums, self._homes, strict=False):
            with self._stages.on(home):
                pieces = tf.split(vector, [self._sizes[index] for index in members]) if members else []
                for index, piece in zip(members, pieces, strict=True):
                    tensors[index] = tf.cast(tf.reshape(piece, self._shapes[index]), self._dtypes[index])
        return [tensors[index] for index in range(self._count)]

    def number(self, sums: Sequence[Any], index: int) -> tf.Tensor:
        """Returns the first element of one tensor, without unpacking the rest."""
        place, members = next((place, members) for place, members in enumerate(self.members) if index in members)
        return tf.cast(sums[place][sum(self._sizes[other] for other in members if other < index)], tf.float32)

    def gradient_runs(self, sums: Sequence[Any]) -> Iterator[tuple[int, tf.Tensor, int]]:
        """Yields the stage, the values and the gradients' offset of each vector with gradients and each `Rows`."""
        for home, members, vector in zip(self._homes, self.members, sums, strict=False):
            if members and members[-1] >= self.first_gradient:
                yield home, vector, sum(self._sizes[index] for index in members if index < self.first_gradient)
        for home, rows in zip(self._homes[len(self.members) :], sums[len(self.members) :], strict=True):
            yield home, rows.values, 0

    def zeros(self) -> Sums:
        def zeros_at(home: int, specs: Any) -> Any:
            with self._stages.on(home):
                return tf.nest.map_structure(lambda spec: tf.zeros([n or 0 for n in spec.shape], spec.dtype), specs)

        return list(map(zeros_at, self._homes, self.specs))
