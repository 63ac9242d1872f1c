"""Placing the operations of a traced graph beside their data.

A gradient tape and an optimizer name no device, so TensorFlow would run all their operations on the first.
"""

import math

import tensorflow as tf

from virtualflow.backends.tensorflow.internals.tf_graphs import set_device, variables_so_far

_UNKNOWN_LENGTH = 64


def place_beside_inputs(graph: tf.Graph) -> None:
    """Gives each operation that has no device that of its most telling input.

    That is a variable, else something that a layer computed or read, else anything placed, and the largest of its kind.
    So a layer's backward pass follows the activations and weights that it needs, not the gradient that it is handed.
    """
    variables = {id(variable.handle): variable for variable in variables_so_far(graph)}
    sizes = {inner.op: _size(variables[id(outer)]) for outer, inner in graph.captures if id(outer) in variables}
    homes = {inner.op: outer.device for outer, inner in graph.captures if inner.op in sizes}
    anchors = set()

    def weight(tensor: tf.Tensor) -> tuple[bool, bool, int]:
        return tensor.op in sizes, tensor.op in anchors, sizes.get(tensor.op) or _size(tensor)

    for operation in graph.get_operations():
        if operation.device and operation not in sizes:
            homes[operation] = operation.device
            anchors.add(operation)
        # A scalar, such as the loss or the learning rate, reaches every stage and says nothing of where one is.
        elif placed := [tensor for tensor in operation.inputs if tensor.op in homes and weight(tensor)[2] > 1]:
            source = max(placed, key=weight).op
            homes[operation] = homes[source]
            set_device(operation, homes[source])
            if source in sizes:
                anchors.add(operation)


def _size(value: tf.Tensor | tf.Variable) -> int:
    if value.shape.rank is None:
        return _UNKNOWN_LENGTH
    return int(math.prod(_UNKNOWN_LENGTH if length is None else length for length in value.shape.as_list()))
