"""Running many steps of a small model in one execution, on a worker that is alone.

The loop calls the very functions that a single step calls, and TensorFlow is kept from merging or optimising them anew.
So it gives the bits of single steps, which a dry run confirms, and whether to use it may depend on timings.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from virtualflow.backends.tensorflow.internals.tf_context import function_config
from virtualflow.backends.tensorflow.step.functions.function import Function, trace_own
from virtualflow.backends.tensorflow.step.step_statistics import StepStatistics
from virtualflow.core.mapping.tree import fold

DRY_RUN_STEPS = 3
NOTICEABLE = {"PyFunc", "PyFuncStateless", "EagerPyFunc", "PrintV2"}
"""The script would notice the dry run through these operations."""

Call = Callable[..., list[tf.Tensor]]


def _unoptimised() -> bytes:
    config = tf.compat.v1.ConfigProto.FromString(function_config())
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    return bytes(config.SerializeToString())


class MultiStep:
    """A loop of steps in one graph.

    Its inputs are `stacks`: each input of each virtual node in turn, with the steps along a new first axis.
    """

    def __init__(self, node: Call, apply: Call, nodes: int, variables: Sequence[tf.Variable]) -> None:
        """`apply` returns one vector of logs, and writes only `variables`."""
        self._node, self._apply, self._nodes, self._variables = node, apply, nodes, variables
        self._read = Function(trace_own(lambda: [variable.read_value() for variable in variables], []), pure=True)
        self._loops: dict[tuple[Any, ...], Function | None] = {}
        """The loop for each choice of statistics and shapes of inputs, or None where the dry run has failed."""

    def __call__(self, stacks: Sequence[np.ndarray], step_statistics: StepStatistics | None) -> list[np.ndarray] | None:
        """Runs the steps, and returns their logs and their rows of step statistics.

        After an error it returns None and has changed nothing. Single steps then meet that error, and explain it.
        """
        before, key = self._read(), (step_statistics, *(stack.shape[1:] for stack in stacks))
        try:
            if key not in self._loops:
                self._loops[key] = self._tried_loop(step_statistics, [stack[:DRY_RUN_STEPS] for stack in stacks])
            return list(map(np.asarray, loop(*stacks))) if (loop := self._loops[key]) else None
        except tf.errors.OpError:
            self._restore(before)
            return None

    def _step(self, step_statistics: StepStatistics | None, inputs: Sequence[Any]) -> tuple[tf.Tensor, tf.Tensor]:
        width = len(inputs) // self._nodes
        each = ((range(n, n + 1), self._node(*inputs[n * width : (n + 1) * width])) for n in range(self._nodes))
        [(_, sums)] = fold(each, self._nodes, lambda left, right: list(map(tf.add, left, right)))
        row = step_statistics.row(sums) if step_statistics else tf.zeros([0])
        return self._apply(*sums)[0], row

    def _steps(self, step_statistics: StepStatistics | None, *stacks: tf.Tensor) -> list[tf.Tensor]:
        def body(index: tf.Tensor, *arrays: tf.TensorArray) -> Any:
            results = self._step(step_statistics, [tf.gather(stack, index) for stack in stacks])
            return index + 1, *(array.write(index, result) for array, result in zip(arrays, results, strict=True))

        count = tf.shape(stacks[0])[0]
        start = 0, tf.TensorArray(tf.float64, count), tf.TensorArray(tf.float32, count)
        _, *arrays = tf.while_loop(lambda index, *_: index < count, body, start, parallel_iterations=1)
        return [array.stack() for array in arrays]

    def _tried_loop(self, step_statistics: StepStatistics | None, stacks: Sequence[np.ndarray]) -> Function | None:
        """Traces the loop, and returns it if a dry run gives the same bits as single steps."""
        specs = [tf.TensorSpec([None, *stack.shape[1:]], stack.dtype) for stack in stacks]
        loop = Function(trace_own(partial(self._steps, step_statistics), specs), pure=False, config=_unoptimised())

        def singly() -> Any:
            return zip(*(self._step(step_statistics, inputs) for inputs in zip(*stacks, strict=True)), strict=True)

        before, outcomes = self._read(), []
        for run in (partial(loop, *stacks), singly):
            outcomes.append([np.asarray(value).tobytes() for value in (*run(), *self._read())])
            self._restore(before)
        return loop if outcomes[0] == outcomes[1] else None

    def _restore(self, values: Sequence[tf.Tensor]) -> None:
        for variable, value in zip(self._variables, values, strict=True):
            variable.assign(value)
