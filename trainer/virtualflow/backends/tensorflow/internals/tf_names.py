"""Names for traced functions that are equal in all processes."""

import itertools
from collections.abc import Iterator

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import concrete_function

from virtualflow.core import codec

_numbered = concrete_function._inference_name
_counts: dict[str, Iterator[int]] = {}


def name_by_contents(graph: tf.Graph) -> None:
    """Names a function that is being traced by its operations so far, and by how many like it have come before.

    XLA finds a stored program by this name, to which TensorFlow would add a count of all that the process has made.
    No name is given twice, since within a process XLA takes two functions of one name for the same.
    Assumes that a graph's `name` is read only once it is traced.
    """
    outline = [(each.type, [str(output.shape) for output in each.outputs]) for each in graph.get_operations()]
    stem = f"virtualflow_{codec.checksum(outline)[:16]}"
    graph.name = f"{stem}_{next(_counts.setdefault(stem, itertools.count()))}"
    concrete_function._inference_name = _name_of


def _name_of(name: str) -> str:
    return name if name.rpartition("_")[0] in _counts else _numbered(name)
