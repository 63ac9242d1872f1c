"""Watching a step while it runs, as step records, `virtualflow replay` and `virtualflow check` do."""

import numpy as np
import tensorflow as tf

from virtualflow.backends.tensorflow.step.sums import Sums
from virtualflow.core.data.source import Batch


class StepObserver:
    """Hears of a step's progress, in the order of these methods. This base class ignores all of it."""

    def on_batch(self, batch: Batch) -> None:
        """Is given the batch before the step starts."""

    def on_node(self, phase: int, node: int, sums: Sums) -> None:
        """Is given the results of one of this worker's virtual nodes, on the thread that ran it."""

    def on_sums(self, phase: int, sums: Sums) -> None:
        """Is given the sums of all nodes before they are applied, though variables may already have changed."""

    def fetch(self, scalar_logs: tf.Tensor) -> np.ndarray:
        """Brings the logs to the host at the step's end. An observer may fetch tensors of its own in the same copy."""
        return scalar_logs.numpy()
