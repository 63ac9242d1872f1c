"""Packing a node's many tensors into the few vectors that a group adds up: one for each type and stage."""

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from virtualflow.step.stages import Stages
from virtualflow.step.sums import Rows, Sums

_OWN_VECTOR = 1 << 18
"""A tensor of this many elements travels by itself, which saves copying it twice."""


def _carrier(dtype: tf.DType) -> tf.DType:
    if dtype == tf.float64:
        return dtype
    return tf.float32 if dtype.is_floating else tf.int64


class Packing:
    def __init__(self, tensors: Sequence[tf.Tensor | Rows], stages: Stages, homes: Sequence[int]) -> None:
        """`homes` holds the stage of each of the last tensors. The others belong to the first stage."""
        self._count = len(tensors)
        self._stages = stages
        homes = [0] * (len(tensors) - len(homes)) + list(homes)
        self._tables = [index for index, tensor in enumerate(tensors) if isinstance(tensor, Rows)]
        dense = {index: tensor for index, tensor in enumerate(tensors) if not isinstance(tensor, Rows)}
        self._shapes = {index: tensor.shape.as_list() for index, tensor in dense.items()}
        self._dtypes = {index: tensor.dtype for index, tensor in dense.items()}
        self._sizes = {index: math.prod(shape) for index, shape in self._shapes.items()}
        vectors: dict[tuple[tf.DType, int, int | None], list[int]] = {(tf.float32, 0, None): []}
        for index, size in self._sizes.items():
            key = _carrier(self._dtypes[index]), homes[index], index if size >= _OWN_VECTOR else None
            vectors.setdefault(key, []).append(index)
        self._members = list(vectors.values())
        self._row_kinds = [type(tensors[index]) for index in self._tables]
        self._homes = [home for _, home, _ in vectors] + [homes[index] for index in self._tables]
        self.specs: list[Any] = [
            tf.TensorSpec([sum(self._sizes[index] for index in members) if members else 1], dtype)
            for (dtype, _, _), members in vectors.items()
        ]
        for index, kind in zip(self._tables, self._row_kinds, strict=True):
            self.specs.append(kind(*(tf.TensorSpec([None, *part.shape[1:]], part.dtype) for part in tensors[index])))

    def pack(self, tensors: Sequence[tf.Tensor | Rows]) -> Sums:
        vectors = []
        for members, spec, home in zip(self._members, self.specs, self._homes, strict=False):
            with self._stages.on(home):
                pieces = [tf.reshape(tf.cast(tensors[index], spec.dtype), [-1]) for index in members]
                vectors.append(tf.concat(pieces or [[0.0]], 0))
        return vectors + [tensors[index] for index in self._tables]

    def nest(self, flat: list[tf.Tensor]) -> Sums:
        """Makes `Rows` again of what a traced function has flattened."""
        vectors = len(self._members)
        tables = zip(self._row_kinds, flat[vectors::2], flat[vectors + 1 :: 2], strict=True)
        return [*flat[:vectors], *(kind(indexes, values) for kind, indexes, values in tables)]

    def unpack(self, sums: Sequence[tf.Tensor | Rows]) -> list[tf.Tensor | Rows]:
        tensors = dict(zip(self._tables, sums[len(self._members) :], strict=True))
        for members, vector, home in zip(self._members, sums, self._homes, strict=False):
            with self._stages.on(home):
                pieces = tf.split(vector, [self._sizes[index] for index in members]) if members else []
                for index, piece in zip(members, pieces, strict=True):
                    tensors[index] = tf.cast(tf.reshape(piece, self._shapes[index]), self._dtypes[index])
        return [tensors[index] for index in range(self._count)]

    def zeros(self) -> Sums:
        def zeros_at(home: int, specs: Any) -> Any:
            with self._stages.on(home):
                return tf.nest.map_structure(lambda spec: tf.zeros([n or 0 for n in spec.shape], spec.dtype), specs)

        return list(map(zeros_at, self._homes, self.specs))
