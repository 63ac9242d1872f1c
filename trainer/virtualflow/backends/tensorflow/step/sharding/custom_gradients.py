"""Decides whether a backward function that the script wrote itself can run on each virtual node separately.

A node's upstream gradient covers only its own rows, and may differ from the whole batch's by a factor that is applied
after the sum. So the function must keep rows apart, and must be linear in that gradient. Clipping is not linear.
"""

from collections.abc import Callable

import tensorflow as tf

from virtualflow.backends.tensorflow.internals.tf_tapes import BackwardPass
from virtualflow.backends.tensorflow.step.sharding.kinds import (
    CrossesRows,
    Kind,
    Replicated,
    Sharded,
    Summed,
    is_zero,
    require,
)
from virtualflow.backends.tensorflow.step.sharding.linear_rules import LINEAR, UNCHANGED, summands
from virtualflow.backends.tensorflow.step.sharding.propagation import OF_SHAPE_ALONE, propagate

_PRODUCTS = {"Mul", "MulNoNan", "MatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum"}


def can_be_split(backward: BackwardPass, kind_of: Callable[[tf.Tensor], Kind]) -> bool:
    """Returns whether each node can run this backward pass alone. `kind_of` gives the kinds of the forward pass."""
    known: dict[int, Kind] = {}
    linear = set(map(id, backward.upstream))

    def kind(tensor: tf.Tensor) -> Kind:
        return known.get(id(tensor)) or kind_of(tensor)

    try:
        for gradient, result in zip(backward.upstream, backward.results, strict=True):
            require(isinstance(kind(result), Sharded | Replicated | Summed))
            known[id(gradient)] = Replicated.FIXED if isinstance(kind(result), Summed) else kind(result)
        for op in backward.operations:
            known.update(zip(map(id, op.outputs), propagate(op, list(map(kind, op.inputs))), strict=True))
            places = {place for place, tensor in enumerate(op.inputs) if id(tensor) in linear}
            if places and op.type not in {*OF_SHAPE_ALONE, "ZerosLike", "OnesLike"}:
                require(_is_linear(op, places))
                linear.update(map(id, op.outputs))
        for gradient in backward.gradients:
            require(_is_zero(gradient) or id(gradient) in linear)
            require(isinstance(kind(gradient), Sharded | Replicated | Summed))
    except CrossesRows:
        return False
    return True


def _is_linear(op: tf.Operation, places: set[int]) -> bool:
    """Returns whether the operation is linear in the inputs at these places, taken together."""
    if terms := (range(1, 3) if op.type in ("Select", "SelectV2") else summands(op)):
        return places <= set(terms) and all(place in places or _is_zero(op.inputs[place]) for place in terms)
    if op.type in _PRODUCTS:
        return len(places) == 1
    return places == {0} and op.type in {*LINEAR, *UNCHANGED, "RealDiv", "DivNoNan"} and op.outputs[0].dtype.is_floating


def _is_zero(tensor: tf.Tensor) -> bool:
    return tensor.op.type == "ZerosLike" or is_zero(tensor, Replicated.FIXED)
