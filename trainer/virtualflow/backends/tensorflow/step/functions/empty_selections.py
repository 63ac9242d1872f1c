"""Gives oneDNN's convolutions and max pooling a row of zeros where they would get no rows.

A model may select rows by their values, as a mixture of experts does. A virtual node can then have none, where the
whole batch has some. Given no rows, those kernels return a wrong shape, fail, or abort the process.
"""

import tensorflow as tf

from virtualflow.backends.tensorflow.internals.tf_graphs import replace_input
from virtualflow.backends.tensorflow.internals.tf_ops import uses_onednn
from virtualflow.backends.tensorflow.step.functions.graphs import DATA_DEPENDENT, descendants

_INPUTS_WITH_ROWS = {
    kind: places
    for kinds, places in {
        "Conv2D Conv3D DepthwiseConv2dNative": (0,),
        "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput": (0, 2),
        "Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter": (0, 2),
        "MaxPoolGrad MaxPool3DGrad": (0, 1, 2),
    }.items()
    for kind in kinds.split()
}
"""The first is always the layer's input, or that input's shape. The last is a tensor of rows."""


def allow_no_rows() -> None:
    """Edits those layers of the trace under way that follow a selection. Nothing may use their results afterwards."""
    if not uses_onednn() or tf.config.get_visible_devices("GPU"):
        return
    operations = tf.compat.v1.get_default_graph().get_operations()
    selected = descendants(out for each in operations if DATA_DEPENDENT.search(each.type) for out in each.outputs)
    for operation in [each for each in operations if each.type in _INPUTS_WITH_ROWS and each.inputs[0].op in selected]:
        with tf.device(operation.device):
            _pad(operation)


def _pad(operation: tf.Operation) -> None:
    """Where there are rows, neither the padding nor the cut makes a copy."""
    places, result = _INPUTS_WITH_ROWS[operation.type], operation.outputs[0]
    rows = tf.shape(operation.inputs[places[-1]])[0]
    for place in places:
        if (given := operation.inputs[place]).dtype.is_integer:
            padded = tf.maximum(given, tf.one_hot(0, tf.size(given), dtype=given.dtype))
        else:
            edges = tf.maximum(1 - rows, 0) * tf.pad([[0, 1]], [[0, tf.rank(given) - 1], [0, 0]])
            padded = tf.ensure_shape(tf.pad(given, edges), [None, *given.shape[1:]] if given.shape.rank else None)
        replace_input(operation, place, padded)
    if "Filter" not in operation.type:
        uses = [(user, at) for user in result.consumers() for at, each in enumerate(user.inputs) if each is result]
        cut = tf.ensure_shape(result[:rows], result.shape)
        for user, at in uses:
            replace_input(user, at, cut)
