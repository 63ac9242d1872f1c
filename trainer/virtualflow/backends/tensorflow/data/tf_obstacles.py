"""Finds what in a `tf.data` pipeline keeps state outside its iterator, or makes the iterator too large to save."""

import inspect
import math
from typing import Any

import tensorflow as tf

from virtualflow.backends.tensorflow.internals import tf_data
from virtualflow.backends.tensorflow.internals.tf_shuffles import seeds_of
from virtualflow.backends.tensorflow.step.functions.graphs import hidden_randomness, operation_types, writes_variables
from virtualflow.core.state.content_hash import content_hash
from virtualflow.core.state.generators import Generators
from virtualflow.core.state.outside_variables import outside_variables

MAX_BUFFER_BYTES = 1 << 30
"""The limit on shuffle buffers. An iterator's state is one protocol buffer, which must be smaller than twice this."""

_UNSAVEABLE = {
    "GeneratorDataset": "Dataset.from_generator",
    "LookupTableInsertV2": "a mutable lookup table",
    "QueueDequeueV2": "a queue",
    "IteratorGetNext": "an iterator inside a function",
}


def functions_in(dataset: tf.data.Dataset, stop_at: str = "") -> list[Any]:
    return [function for stage in tf_data.stages_in(dataset, stop_at) for function in tf_data.functions_of(stage)]


def calls_python(functions: list[Any]) -> bool:
    return any(True for function in functions for _ in tf_data.python_functions(function.graph))


def python_code(functions: list[Any]) -> Generators:
    return Generators([code for function in functions for code in tf_data.python_functions(function.graph)])


def outside_state(code: Generators) -> dict[str, str | None]:
    """Returns a hash of each variable that the script's own Python code uses, other than its random generators."""
    functions = filter(inspect.isfunction, code.objects)
    variables = {name: value for function in functions for name, value in outside_variables(function)}
    carried = set(map(id, code.own))
    return {name: content_hash(value, 1 << 20) for name, value in variables.items() if id(value) not in carried}


def hidden_state(head: tf.data.Dataset, code: Generators) -> str | None:
    """Returns why a newcomer would have to replay every pass, or None."""
    for stage in tf_data.stages_in(head):
        kind = tf_data.kind_of(stage)
        nests = any(isinstance(spec, tf.data.DatasetSpec) for spec in tf.nest.flatten(stage.element_spec))
        if kind == "Variant" or (nests and not tf_data.inputs_of(stage)):
            return "the state of a dataset that is held in a tensor cannot be saved"
        if (kind == "Shuffle" and not seeds_of(stage)) or tf_data.rerandomizes(stage) or "DataService" in kind:
            return f"the state of its {kind}Dataset cannot be saved"
        for function in tf_data.functions_of(stage):
            for operation in operation_types(function.graph) & _UNSAVEABLE.keys():
                return f"the state of {_UNSAVEABLE[operation]} cannot be saved"
            if any(tensor.dtype == tf.variant for tensor in function.captured_inputs):
                return f"the state of a dataset that is used inside a {kind} cannot be saved"
    if code.holds_iterator or code.holds_file or code.holds_shared:
        return "a numpy_function or py_function uses an iterator, a file or a global generator, which cannot be saved"
    return None


def obstacle(head: tf.data.Dataset, code: Generators) -> str | None:
    """Returns why a newcomer would have to replay the present pass, or None."""
    for stage in tf_data.stages_in(head):
        kind = tf_data.kind_of(stage)
        if kind in ("Cache", "Snapshot"):
            return f"the state of an iterator would hold all of {kind.lower()}()"
        for function in tf_data.functions_of(stage):
            if operation := hidden_randomness(function.graph):
                return f"the state of {operation} cannot be saved"
            if writes_variables(function.graph):
                return f"a {kind} changes the variable {function.variables[0].name}, ahead of the batches that are used"
    return "a numpy_function or py_function draws from a generator of its own" if code.own else None


def repeated_draw(head: tf.data.Dataset) -> str | None:
    """Returns a random operation that would give each element the same numbers in every pass, or None.

    With a global seed TensorFlow starts a function's draws afresh for each iterator. That does no harm after a
    shuffle, which brings other elements to them, or before a cache, which is meant to keep the first results.
    """
    for stage in tf_data.stages_in(head, "Cache"):
        if not any(seeds and seeds.reshuffles for seeds in map(seeds_of, tf_data.stages_in(stage, "Cache"))):
            for function in tf_data.functions_of(stage):
                if operation := hidden_randomness(function.graph):
                    return operation
    return None


def buffer_obstacle(dataset: tf.data.Dataset, head: tf.data.Dataset, batch_bytes: int, rows: int) -> str | None:
    """Returns a cause for replay if the shuffle buffers are too large to save, and otherwise None.

    Where an element's shape does not tell its size, that is estimated from the base pipeline's first batch.
    """
    total, undecoded = 0.0, tf_data.stages_in(head)
    for stage in (each for each in tf_data.stages_in(dataset) if tf_data.kind_of(each) == "Shuffle"):
        specs = tf.nest.flatten((stage if stage in undecoded else head).element_spec)
        known = all(isinstance(s, tf.TensorSpec) and s.shape.is_fully_defined() and s.dtype != tf.string for s in specs)
        size = sum(math.prod(spec.shape) * spec.dtype.size for spec in specs) if known else batch_bytes / rows
        if any("Batch" in tf_data.kind_of(each) for each in tf_data.stages_in(stage)):
            size = batch_bytes
        counts = [count for count in (tf_data.buffer_size(stage), int(stage.cardinality())) if count > 0]
        total += size * min(counts, default=math.inf)
    return "the buffer of shuffle() holds over 1 GiB" if total > MAX_BUFFER_BYTES else None
