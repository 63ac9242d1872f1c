"""Running a worker's virtual nodes: side by side on CPU cores, in turn on each GPU, or through a pipeline.

A lane is a thread that runs one virtual node at a time.
"""

import contextlib
import functools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

import tensorflow as tf

from virtualflow.plan.mapping import Mapping
from virtualflow.plan.tree import fold
from virtualflow.step.mirrors import DeviceMirror, brought_to, current_mirror, use_mirror
from virtualflow.step.sums import Sums, add_all

T = TypeVar("T")
R = TypeVar("R")


class Lanes:
    def __init__(self, count: int, devices: Sequence[str] = (), exact: bool = True) -> None:
        """With several `devices`, each is one lane. Otherwise `count` lanes share the one."""
        self.exact = exact
        self._devices = devices if len(devices) > 1 else ()
        self.has_gpus = any("GPU" in device for device in devices)
        self._stages = 0
        self.count = len(self._devices) or count
        self._pool: ThreadPoolExecutor | None = None
        os.register_at_fork(after_in_child=lambda: setattr(self, "_pool", None))

    @contextlib.contextmanager
    def through(self, stages: int) -> Iterator[None]:
        """With stages, each virtual node uses all the devices, and as many nodes are in flight as there are lanes."""
        before, self._stages = self._stages, stages
        try:
            yield
        finally:
            self._stages = before

    def finish(self) -> None:
        """A call returns before a GPU has done its work, so a clock that times the work must wait here."""
        if self.has_gpus:
            with tf.device("/device:GPU:0"):  # Every other device's results pass through it.
                tf.raw_ops.SyncDevice()

    def map(self, compute: Callable[[int], T], nodes: range) -> list[T]:
        """Returns `compute(node)` in the order of the nodes."""
        runs = self._runs(compute, nodes, lambda run, results: list(results))
        return [result for results in runs for result in results]

    def sums(self, compute: Callable[[int], Sums], nodes: range, virtual_nodes: int) -> list[Sums]:
        """Returns the sum of each block of the tree that `nodes` hold whole, or if not exact, of all in one buffer."""
        if not self.exact:
            runs = self._runs(compute, nodes, lambda run, results: self._home(functools.reduce(add_all, results)))
            return [functools.reduce(add_all, runs)]

        def add_up(run: range, results: Iterator[Sums]) -> list[tuple[range, Sums]]:
            singles = zip((range(node, node + 1) for node in run), results, strict=True)
            return [(block, self._home(sums)) for block, sums in fold(singles, virtual_nodes, add_all)]

        held = (block for blocks in self._runs(compute, nodes, add_up) for block in blocks)
        return [sums for _, sums in fold(held, virtual_nodes, add_all)]

    def warm(self, work: Callable[[], object]) -> None:
        """Runs `work` once on each device."""
        self.map(lambda _: work(), range(len(self._devices) or 1))

    def idleness(self, nodes: range) -> str | None:
        """A warning, if some of the devices get no virtual node."""
        if (self._stages or len(nodes)) >= len(self._devices):
            return None
        if self._stages:
            return (
                f"A worker has {len(self._devices)} devices but the model {self._stages} stages, so the rest stand "
                "idle. Give each worker as many GPUs as there are stages, and the job more workers."
            )
        return (
            f"A worker has {len(self._devices)} devices but {len(nodes)} virtual node(s), so the rest stand idle. "
            "Give the job no more GPUs than virtual nodes."
        )

    def _home(self, sums: Sums) -> Sums:
        return brought_to(self._devices[0], sums) if current_mirror() else sums

    def _runs(self, compute: Callable[[int], T], nodes: range, use: Callable[[range, Iterator[T]], R]) -> list[R]:
        """Gives each device a consecutive run of the nodes, and has it `use` their results there."""
        if self.count == 1 or len(nodes) == 1:
            return [use(nodes, map(compute, nodes))]
        if self._stages or not self._devices:
            return [use(nodes, self._side_by_side(compute, nodes))]
        mapping = Mapping.even(len(nodes), min(len(nodes), self.count))

        def on_device(index: int) -> R:
            places = mapping.nodes(index)
            run = nodes[places.start : places.stop]
            use_mirror(DeviceMirror(self._devices[index]) if index else None)
            try:
                with tf.device(self._devices[index]):
                    return use(run, map(compute, run))
            finally:
                use_mirror(None)  # A model with stages may use this thread next.

        return list(self._side_by_side(on_device, range(len(mapping.counts))))

    def _side_by_side(self, compute: Callable[[int], T], indexes: Iterable[int]) -> Iterator[T]:
        """Yields in order, with a bounded number of results held."""
        self._pool = self._pool or ThreadPoolExecutor(self.count, thread_name_prefix="virtualflow-lane")
        running: deque[Future[T]] = deque()
        try:
            for index in indexes:
                running.append(self._pool.submit(compute, index))
                if len(running) > self.count:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        finally:
            wait(running)  # After an error, nothing may still be reading the weights.
