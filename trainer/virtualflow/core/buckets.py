"""Sorting a virtual node's many tensors into the few vectors that a group adds up, and those into gradient buckets.

The result follows from the sizes alone, so all members agree on it.
"""

from collections.abc import Container, Hashable, Mapping
from typing import Generic, NamedTuple, TypeVar

K = TypeVar("K", bound=Hashable)

_OWN_VECTOR = 1 << 18
"""A tensor of this many elements travels by itself, which saves copying it twice."""
_LEAST_BUCKET = 1 << 16
_BUCKETS = 8


class Layout(NamedTuple, Generic[K]):
    """Holds each vector's kind and the indexes of its tensors, and each gradient bucket's vectors."""

    kinds: list[K]
    members: list[list[int]]
    buckets: list[list[int]]


def lay_out(sizes: Mapping[int, int], kinds: Mapping[int, K], gradients: Container[int], first: K) -> Layout[K]:
    """Takes each tensor's size and kind by its index, with the gradients in the order of the forward pass.

    Only tensors of one kind share a vector. The first vector is of the kind `first`, and may have no members.
    """
    buckets = _buckets({index: size for index, size in sizes.items() if index in gradients})
    vectors: dict[tuple[K, int | None, int | None], list[int]] = {(first, None, None): []}
    for index, size in sizes.items():
        vectors.setdefault((kinds[index], index if size >= _OWN_VECTOR else None, buckets.get(index)), []).append(index)
    places = [[place for place, key in enumerate(vectors) if key[-1] == n] for n in sorted({*buckets.values()})]
    return Layout([kind for kind, *_ in vectors], list(vectors.values()), places)


def _buckets(sizes: dict[int, int]) -> dict[int, int]:
    """Returns each gradient's bucket, in the order of the backward pass. Those that are made last get none."""
    least = max(sum(sizes.values()) // _BUCKETS, _LEAST_BUCKET)
    buckets: list[list[int]] = [[]]
    for index in reversed(sizes):
        filled = sum(sizes[earlier] for earlier in buckets[-1])
        if filled >= _LEAST_BUCKET and filled + sizes[index] > least + _LEAST_BUCKET:
            buckets.append([])
        buckets[-1].append(index)
    numbers: dict[int, int] = {}
    for number, bucket in enumerate(buckets[:-1]):
        # A few biases beside large tensors are not worth a message of their own.
        small = sum(sizes[index] for index in bucket if sizes[index] < _OWN_VECTOR)
        numbers |= {index: number for index in bucket if sizes[index] >= _OWN_VECTOR or small >= _LEAST_BUCKET // 2}
    return numbers
