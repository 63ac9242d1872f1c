"""Questions about a traced graph: what hidden state it has, and what a tensor is computed from."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Container, Iterable, Iterator

import tensorflow as tf

from virtualflow.backends.tensorflow.internals.tf_graphs import nested_operations
from virtualflow.core.errors import FatalError
from virtualflow.core.own_code import is_own_file

_RANDOM = {
    "RandomUniform": "tf.random.uniform",
    "RandomUniformInt": "tf.random.uniform",
    "RandomStandardNormal": "tf.random.normal",
    "TruncatedNormal": "tf.random.truncated_normal",
    "ParameterizedTruncatedNormal": "tf.random.truncated_normal",
    "RandomShuffle": "tf.random.shuffle",
    "RandomGamma": "tf.random.gamma",
    "RandomPoisson": "tf.random.poisson",
    "RandomPoissonV2": "tf.random.poisson",
    "Multinomial": "tf.random.categorical",
    "RandomCrop": "tf.image.random_crop",
    "SampleDistortedBoundingBox": "tf.image.sample_distorted_bounding_box",
    "SampleDistortedBoundingBoxV2": "tf.image.sample_distorted_bounding_box",
    "RngReadAndSkip": "tf.random.Generator",
    "RngSkip": "tf.random.Generator",
}
DATA_DEPENDENT = re.compile("^(Where|Unique|ListDiff|DynamicPartition|NonMaxSuppression)")
"""The types of operation whose results' shapes follow from the values of their inputs."""
_WRITES = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp", "ResourceScatter", "ResourceApply")


def _operations(graph: tf.Graph) -> Iterator[tuple[str, str]]:
    """Yields the type and name of each operation, including those in branches, loops and nested functions."""
    for operation in graph.get_operations():
        yield operation.type, operation.name
    yield from nested_operations(graph)


def needed_operations(graph: tf.Graph) -> Iterator[tuple[str, str]]:
    """Yields the type and name of each operation, but for those at the top level that no result depends on."""
    waiting = [output.op for output in graph.outputs] + list(graph.control_outputs)
    seen = set(waiting)
    for operation in waiting:
        yield operation.type, operation.name
        sources = [source.op for source in operation.inputs] + list(operation.control_inputs)
        waiting += [source for source in dict.fromkeys(sources) if source not in seen]
        seen.update(sources)
    yield from nested_operations(graph)


def ancestors(
    results: Iterable[tf.Tensor | tf.Operation], made: Container[tf.Operation] = (), ends: Container[str] = ()
) -> list[tf.Operation]:
    """Returns the operations that the results depend on, in the graph's order but with each after its inputs.

    The search stops before those that are `made`, and at those of the types in `ends`.
    """
    lasts = (result.op if tf.is_tensor(result) else result for result in results)
    waiting = list(dict.fromkeys(operation for operation in lasts if operation not in made))
    sources: dict[tf.Operation, list[tf.Operation]] = {}
    while waiting:
        if (operation := waiting.pop()) not in sources:
            inputs = () if operation.type in ends else operation.inputs
            sources[operation] = [each.op for each in inputs if each.op not in made]
            waiting += sources[operation]
    waiting = [each for each in reversed(operation.graph.get_operations()) if each in sources] if sources else []
    ordered: dict[tf.Operation, None] = {}
    while waiting:
        if missing := [source for source in sources[waiting[-1]] if source not in ordered]:
            waiting += missing
        else:
            ordered[waiting.pop()] = None
    return list(ordered)


def descendants(sources: Iterable[tf.Tensor]) -> set[tf.Operation]:
    """Returns the operations traced so far that depend on these tensors."""
    waiting, found = [operation for source in sources for operation in source.consumers()], set()
    while waiting:
        if (operation := waiting.pop()) not in found:
            found.add(operation)
            waiting += [consumer for output in operation.outputs for consumer in output.consumers()]
    return found


def origin(operation: tf.Operation) -> str:
    """Returns an operation's name, which includes its layer's, and the script's line that made it, if that is known."""
    own = [frame for frame in operation.traceback or () if is_own_file(frame.filename)]
    return f"{operation.name}, from {os.path.basename(own[-1].filename)}:{own[-1].lineno}" if own else operation.name


def _origin(graph: tf.Graph, name: str) -> str:
    return next((origin(operation) for operation in graph.get_operations() if operation.name == name), name)


def hidden_randomness(graph: tf.Graph) -> str | None:
    """Names a random operation that keeps its own state, if there is one."""
    for kind, name in _operations(graph):
        if kind in _RANDOM or kind.endswith("CandidateSampler"):
            return f"{_RANDOM.get(kind, kind)} (the operation {kind} at {_origin(graph, name)})"
    return None


def refuse_hidden_state(graph: tf.Graph, where: str) -> None:
    """Raises `FatalError` if the graph draws from a random state of its own, or writes a `tf.Variable`."""
    if operation := hidden_randomness(graph):
        raise FatalError(
            f"{where} uses {operation}, whose hidden state would differ from worker to worker. "
            "Draw with the functions of tf.random or keras.random, and not in a tf.function that branches on a tensor."
        )
    for kind, name in _operations(graph):
        if kind.startswith(_WRITES):
            raise FatalError(
                f"{where} writes to a tf.Variable (at {_origin(graph, name)}), which would differ from worker to "
                "worker. Keep state in a layer's add_weight() or in a Keras metric."
            )


def writes_variables(graph: tf.Graph) -> bool:
    return any(kind.startswith(_WRITES) or kind.startswith("Rng") for kind, _ in _operations(graph))


def operation_types(graph: tf.Graph) -> set[str]:
    return {kind for kind, _ in _operations(graph)}


def outline(graphs: Iterable[tf.Graph]) -> Counter[bytes]:
    """Counts the graphs' operations and constants, without the names that differ from one trace to the next."""
    counts: Counter[bytes] = Counter()
    for graph in graphs:
        definition = graph.as_graph_def()
        for node in (*definition.node, *(node for f in definition.library.function for node in f.node_def)):
            values = [v for _, v in sorted(node.attr.items()) if v.WhichOneof("value") in ("tensor", "f", "i", "b")]
            counts[hashlib.sha256(b"".join([node.op.encode(), *(v.SerializeToString() for v in values)])).digest()] += 1
    return counts
