"""Finds the kinds of an operation's outputs from those of its inputs, without changing the graph."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import tensorflow as tf

from virtualflow.backends.tensorflow.internals.tf_graphs import called_graph
from virtualflow.backends.tensorflow.internals.tf_tapes import has_custom_gradient
from virtualflow.backends.tensorflow.step.sharding.kinds import (
    CrossesRows,
    Kind,
    Opaque,
    Partial,
    Ratio,
    Replicated,
    RowIndexes,
    Sharded,
    Sizes,
    are_replicated,
    require,
)
from virtualflow.backends.tensorflow.step.sharding.linear_rules import follow_partial
from virtualflow.backends.tensorflow.step.sharding.row_rules import RULES
from virtualflow.backends.tensorflow.step.sharding.size_rules import follow_sizes, shape_of

CALLS = {"PartitionedCall", "StatefulPartitionedCall"}
LOOPS = {"While", "StatelessWhile"}
BRANCHES = {"If", "StatelessIf"}
OF_SHAPE_ALONE = {"Shape", "ShapeN", "Size", "Rank", "TensorListLength"}


def propagate(op: tf.Operation, kinds: Sequence[Kind]) -> list[Kind]:
    """Returns the outputs' kinds. Raises `CrossesRows` unless each node can run the operation on these inputs."""
    count = len(op.outputs)
    if are_replicated(kinds) or not count:
        return [max((kind for kind in kinds if isinstance(kind, Replicated)), default=Replicated.FIXED)] * count
    if op.type == "IdentityN":
        return list(kinds)
    if op.type in OF_SHAPE_ALONE:
        return [_of_shape(op.type, tensor, kind) for tensor, kind in zip(op.inputs, kinds, strict=True)]
    if op.type in CALLS | LOOPS | BRANCHES:
        return _through_functions(op, [Replicated.FROM_SHAPES if kind is Replicated.WHOLE else kind for kind in kinds])
    if op.type in ("ZerosLike", "OnesLike") and isinstance(kinds[0], Partial | Sizes):
        require(op.inputs[0].shape.is_fully_defined())
        return [Replicated.FROM_SHAPES]
    if op.type in ("CudnnRNN", "CudnnRNNV3"):
        return _of_cudnn(op, kinds)
    if any(isinstance(kind, Partial) for kind in kinds):
        return [follow_partial(op, kinds)] * count
    if all(isinstance(kind, Sizes | Replicated) for kind in kinds):
        with suppress(CrossesRows):
            return follow_sizes(op, kinds)
    require(op.type in RULES)
    return [RULES[op.type](op, kinds)] * count


def _of_shape(question: str, tensor: tf.Tensor, kind: Kind) -> Kind:
    if isinstance(kind, Replicated):
        return kind
    if isinstance(kind, RowIndexes):
        kind = Sharded(0, kind.order)
    if not isinstance(kind, Sharded):
        require(tensor.shape.is_fully_defined())
    elif question == "Size":
        return Sizes(np.array(True), kind.order)
    elif question in ("Shape", "ShapeN"):
        return shape_of(tensor, kind)
    return Replicated.FROM_SHAPES


def _of_cudnn(op: tf.Operation, kinds: Sequence[Kind]) -> list[Kind]:
    """Follows a cuDNN RNN, whose sequences have the rows before or after time, and whose states have them second."""
    sequences = Sharded(int(op.type == "CudnnRNN" or op.get_attr("time_major")))
    require(kinds[0] == sequences and kinds[1] == Sharded(1) and isinstance(kinds[3], Replicated))
    require(kinds[2] == Sharded(1) or op.get_attr("rnn_mode") != b"lstm")
    require(all(kind == Sharded() for kind in kinds[4:]))
    return [sequences, Sharded(1), Sharded(1), *[Opaque.UNKNOWN] * (len(op.outputs) - 3)]


def _through_functions(op: tf.Operation, kinds: list[Kind]) -> list[Kind]:
    """Follows a call, a branch or a loop. Nodes can exchange nothing inside it, and must all take the same path."""
    if op.type in CALLS:
        return _through(called_graph(op, "f"), kinds)
    if op.type in BRANCHES:
        require(isinstance(kinds[0], Replicated))
        sides = [_through(called_graph(op, name), kinds[1:]) for name in ("then_branch", "else_branch")]
        return list(map(_either, *sides, op.outputs))
    while True:
        after = list(map(_either, kinds, _through(called_graph(op, "body"), kinds), op.outputs))
        if all(new is old for new, old in zip(after, kinds, strict=True)):
            require(are_replicated(_through(called_graph(op, "cond"), kinds)))
            return kinds
        kinds = after


def _through(graph: tf.Graph, given: Sequence[Kind]) -> list[Kind]:
    known = {id(tensor): kind for tensor, kind in zip(graph.inputs, given, strict=True)}
    for op in graph.get_operations():
        if op.type != "Placeholder":
            require(op.type != "IdentityN" or not has_custom_gradient(op))  # Its backward function cannot be seen here.
            try:
                kinds = propagate(op, [known[id(tensor)] for tensor in op.inputs])
                require(not any(isinstance(kind, Ratio) for kind in kinds))
            except CrossesRows:  # It may only feed an assertion.
                kinds = [Opaque.UNKNOWN] * len(op.outputs)
            known.update(zip(map(id, op.outputs), kinds, strict=True))
    results = [known[id(tensor)] for tensor in graph.outputs]
    require(Opaque.UNKNOWN not in results)
    return [type(kind)() if isinstance(kind, Partial) and not isinstance(kind, Ratio) else kind for kind in results]


def _either(first: Kind, second: Kind, tensor: tf.Tensor) -> Kind:
    """Returns the kind of a value that may be of either kind. It returns `first` itself if that covers both."""
    if isinstance(first, Replicated) and isinstance(second, Replicated):
        return max(first, second)
    if tensor.dtype == tf.variant and isinstance(first, Replicated):  # The tensor list was empty.
        return second
    if isinstance(first, Sizes) and isinstance(second, Sizes):
        require(first.order == second.order and np.array_equal(first.of_rows, second.of_rows))
    else:
        require(first == second)
    return first
