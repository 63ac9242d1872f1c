"""The stages of a `tf.data` pipeline, the state of its iterator, and the names of its caches."""

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import script_ops

DATA_DEVICE = "/device:CPU:0"


def rename_cache_files(rename: Callable[[str], str]) -> None:
    """Passes the file name of every later `Dataset.cache` through `rename`, unless the name is a tensor.

    Assumes that no subclass overrides that method.
    """
    cache = tf.data.Dataset.cache

    @functools.wraps(cache)
    def renamed(self: tf.data.Dataset, filename: Any = "", name: str | None = None) -> tf.data.Dataset:
        is_file = isinstance(filename, str | bytes) and filename
        return cache(self, rename(os.fsdecode(filename)) if is_file else filename, name)

    tf.data.Dataset.cache = renamed


def kind_of(dataset: tf.data.Dataset) -> str:
    """Returns the kind of the last stage, such as Map, Batch or Shuffle. Assumes that its class is named so."""
    return type(dataset).__name__.lstrip("_").removesuffix("Dataset")


def inputs_of(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    """Returns the stages that feed this one. A reader such as `TextLineDataset` wraps a pipeline of file names."""
    return [dataset._impl] if hasattr(dataset, "_impl") else list(dataset._inputs())


def given_tensors(stage: tf.data.Dataset) -> list[tf.Tensor]:
    """Returns the tensors of a `from_tensor_slices` stage. The names that `list_files` has found are in one too."""
    return list(stage._tensors) if kind_of(stage) == "TensorSlice" else []


def stages_in(dataset: tf.data.Dataset, stop_at: str = "") -> list[tf.data.Dataset]:
    """Returns the dataset and all stages that feed it, each once, except those behind a stage of kind `stop_at`."""
    stages = [dataset]
    for stage in stages:
        stages += [each for each in inputs_of(stage) if kind_of(stage) != stop_at and each not in stages]
    return stages


def functions_of(stage: tf.data.Dataset) -> list[Any]:
    """Returns what was given to `map`, `filter` or the like, as concrete functions of an element's flat tensors."""
    return [wrapper.function for wrapper in stage._functions()]


def mapped_function(stage: tf.data.Dataset) -> Callable[..., Any]:
    """Returns the Python function that was given to `map`."""
    function: Callable[..., Any] = stage._functions()[0]._func
    return function


def python_functions(graph: tf.Graph) -> Iterator[Any]:
    """Yields what the graph's `numpy_function`s and `py_function`s call, in TensorFlow's wrappers."""
    nested = (node for function in graph._functions.values() for node in function.cached_definition.node_def)
    for node in (*(operation.node_def for operation in graph.get_operations() if "PyFunc" in operation.type), *nested):
        if "PyFunc" in node.op:
            yield script_ops._py_funcs.get(node.attr["token"].s.decode())


def buffer_size(stage: tf.data.Dataset) -> int:
    """Returns the buffer size of a shuffle or a prefetch. It is negative if TensorFlow chooses it."""
    return int(stage._buffer_size)


def batching(stage: tf.data.Dataset) -> tuple[int, bool]:
    """Returns the size of a batch, and whether a short one is dropped."""
    return int(stage._batch_size), bool(stage._drop_remainder)


def count_of(stage: tf.data.Dataset) -> int:
    """Returns the count of a repeat, a take or a skip."""
    return int(stage._count)


def rerandomizes(stage: tf.data.Dataset) -> bool:
    """Returns whether it is a `Dataset.random` that gives other numbers in each pass."""
    return kind_of(stage) == "Random" and bool(stage._rerandomize)


def iterator_state(iterator: tf.data.Iterator) -> bytes:
    """Serializes an iterator, and silently leaves out any state that the pipeline's functions have."""
    [resource] = tf.nest.flatten(iterator, expand_composites=True)
    with tf.device(DATA_DEVICE):
        state = tf.raw_ops.SerializeIterator(resource_handle=resource, external_state_policy=1)
        return bytes(tf.io.serialize_tensor(state).numpy())


def restore_iterator(iterator: tf.data.Iterator, state: bytes) -> None:
    [resource] = tf.nest.flatten(iterator, expand_composites=True)
    with tf.device(DATA_DEVICE):
        tf.raw_ops.DeserializeIterator(resource_handle=resource, serialized=tf.io.parse_tensor(state, tf.variant))
