"""An update that can start before all its sums have arrived.

Each wave of sums reaches the traced update through a queue of its own, so TensorFlow updates a variable as soon as its
gradient is there. Whatever needs all gradients, such as a global norm or a loss scale's check, simply waits.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import tensorflow as tf

from virtualflow.backends.tensorflow.step.functions.function import Function, trace, trace_own
from virtualflow.backends.tensorflow.step.sums import Sums
from virtualflow.core.summands import Rows
from virtualflow.core.task import Buckets


class StreamedUpdate:
    """Early or not, the same graph runs. An early start keeps the old values, which takes memory."""

    def __init__(
        self, apply: Callable[..., Any], specs: Sequence[Any], buckets: Buckets, zeros: Callable[[], Sums]
    ) -> None:
        self._zeros = zeros
        rest = [index for index in range(len(specs)) if not any(index in bucket for bucket in buckets)]
        self._buckets = [*buckets, rest]
        kinds = [[specs[index] for index in bucket] for bucket in self._buckets]
        self._queues = [tf.queue.FIFOQueue(1, [spec.dtype for spec in tf.nest.flatten(kind)]) for kind in kinds]

        def update() -> Any:
            sums: dict[int, Any] = {}
            for bucket, kind, queue in zip(self._buckets, kinds, self._queues, strict=True):
                flat = zip(tf.nest.flatten(queue.dequeue()), tf.nest.flatten(kind), strict=True)
                shaped = [tf.ensure_shape(tensor, spec.shape) for tensor, spec in flat]
                sums |= zip(bucket, tf.nest.pack_sequence_as(kind, shaped), strict=True)
            return apply(*(sums[index] for index in range(len(specs))))

        self.traced = traced = trace(update, [])
        self._update = Function(traced, pure=False, waits=True)
        self._read = Function(
            trace_own(lambda: [variable.read_value() for variable in traced.variables], []), pure=True
        )
        self._fed: set[int] = set()
        self._running: Future[list[tf.Tensor]] | None = None
        self._before: list[tf.Tensor] = []

    def start(self, arrived: Mapping[int, tf.Tensor | Rows]) -> None:
        """May be called again as more arrives. Then either call the update, or `cancel` it."""
        self._feed(arrived)
        if self._fed and not self._running:
            self._before = self._read()  # They share the variables' memory, so TensorFlow writes elsewhere.
            thread = ThreadPoolExecutor(1, thread_name_prefix="virtualflow-update")
            self._running = thread.submit(self._update)
            thread.shutdown(wait=False)

    def __call__(self, *sums: tf.Tensor | Rows) -> list[tf.Tensor]:
        self._feed(dict(enumerate(sums)))
        running, self._running, self._fed, self._before = self._running, None, set(), []
        return running.result() if running else self._update()

    def cancel(self) -> None:
        """Undoes an early start."""
        if before := self._before:
            self(*self._zeros())
            for variable, value in zip(self.traced.variables, before, strict=True):
                variable.assign(value)

    def _feed(self, arrived: Mapping[int, tf.Tensor | Rows]) -> None:
        for number, (bucket, queue) in enumerate(zip(self._buckets, self._queues, strict=True)):
            if number not in self._fed and all(index in arrived for index in bucket):
                flat = tf.nest.flatten([arrived[index] for index in bucket])
                tf.raw_ops.QueueEnqueueV2(handle=queue.queue_ref, components=flat)
                self._fed.add(number)
