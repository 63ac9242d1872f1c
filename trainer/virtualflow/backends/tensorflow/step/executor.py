"""Running a worker's virtual nodes: side by side on CPU cores, in turn on each GPU, or through a pipeline.

A lane is a thread that runs one virtual node at a time.
"""

import contextlib
import functools
import os
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from virtualflow.backends.tensorflow.step.functions.gradient_hooks import listening
from virtualflow.backends.tensorflow.step.host_memory import as_tensor
from virtualflow.backends.tensorflow.step.mirrors import DeviceMirror, brought_to, current_mirror, use_mirror
from virtualflow.backends.tensorflow.step.sums import RepeatedRows, Rows, Sums, add, constant
from virtualflow.core.codec import Tree
from virtualflow.core.cuda.driver import Gpu
from virtualflow.core.mapping.mapping import Mapping
from virtualflow.core.mapping.tally import Tally, pairing

T = TypeVar("T")

PIPELINE_SLACK = 2


class Executor:
    def __init__(self, count: int, devices: Sequence[str] = (), exact: bool = True) -> None:
        """With several `devices`, each is one lane. Otherwise `count` lanes share the one."""
        self.exact = exact
        self._devices = devices if len(devices) > 1 else ()
        self.has_gpus = any("GPU" in device for device in devices)
        self._stages = 0
        self.count = len(self._devices) or count
        self._pools: dict[int, ThreadPoolExecutor] = {}
        os.register_at_fork(after_in_child=self._pools.clear)

    @contextlib.contextmanager
    def through(self, stages: int) -> Iterator[None]:
        """With stages, each virtual node uses all the devices, and more nodes are in flight than there are devices."""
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
        return self._each(self._runs(nodes), lambda _, node: compute(node))

    def sums(
        self,
        compute: Callable[[int], Sums],
        nodes: range,
        virtual_nodes: int,
        offer: Callable[[int, dict[int, Any]], None] | None = None,
    ) -> list[Sums]:
        """Returns the sum of each block of the tree that `nodes` hold whole, or if not exact, of all in one buffer.

        Each dense vector goes to `offer` as soon as it is whole, which may be during the last nodes' backward passes.
        """
        if len(nodes) == 1 and not offer:
            return [compute(nodes[0])]
        runs = self._runs(nodes)
        own = [pairing(_singles(run), virtual_nodes, self.exact) for run in runs]
        joint = pairing(tuple(top for pairs in own for top in pairs.tops), virtual_nodes, self.exact)
        sums: dict[range, dict[int, Any]] = {block: {} for block in joint.tops}

        def keep(block: range, parts: dict[int, Any]) -> None:
            sums[block] |= parts
            if offer:
                offer(joint.tops.index(block), {i: part for i, part in parts.items() if not isinstance(part, Rows)})

        home = Tally(joint.partners, self._add_at_home if len(runs) > 1 else add, keep)
        tallies = [
            Tally[int, Any](pairs.partners, add, lambda block, parts: home.put(block, self._home(parts)))
            for pairs in own
        ]
        # Only a node that nothing follows in its lane gains by handing its gradients over early.
        last = self.count if len(runs) == 1 else int(self.has_gpus)

        def add_node(index: int, node: int) -> None:
            taken: set[int] = set()

            def take(parts: dict[int, Any]) -> None:
                fresh = {place: part for place, part in parts.items() if place not in taken}
                taken.update(fresh)
                parts.clear()  # So that each can be freed once it has been added.
                tallies[index].put(range(node, node + 1), fresh)

            with listening(take if offer and node >= runs[index].stop - last else None):
                results = dict(enumerate(compute(node)))
            take(results)

        self._each(runs, add_node)
        return [[parts[place] for place in range(len(parts))] for parts in sums.values()]

    def to_tree(self, sums: Sums) -> Tree:
        return [(type(s).__name__, *map(np.asarray, s)) if isinstance(s, Rows) else np.asarray(s) for s in sums]

    def from_tree(self, tree: Tree) -> Sums:
        kinds = {kind.__name__: kind for kind in (Rows, RepeatedRows)}
        return [kinds[s[0]](*map(as_tensor, s[1:])) if isinstance(s, tuple) else as_tensor(s) for s in tree]

    def gpus(self) -> list[str | None]:
        """Stages use several devices for one node, so none of them can be named."""
        if self._stages and self._devices:
            return [None]
        return [_uuid(index) if self.has_gpus else None for index in range(len(self._devices) or 1)]

    def device_of(self, node: int, nodes: range) -> int:
        return next(index for index, run in enumerate(self._runs(nodes)) if node in run)

    def on_device(self, device: int, work: Callable[[], T]) -> T:
        if not device:
            return work()
        [result] = self._each([range(0)] * device + [range(1)], lambda *_: work())
        return result

    def is_finite(self, sums: Sums) -> bool:
        """The first vector holds the loss, and what the backward pass makes last."""
        return bool(np.isfinite(tf.raw_ops.Sum(input=sums[0], axis=constant(0))))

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

    def _home(self, parts: dict[int, Any]) -> dict[int, Any]:
        if not current_mirror():
            return parts
        return dict(zip(parts, brought_to(self._devices[0], list(parts.values())), strict=True))

    def _add_at_home(self, left: tf.Tensor | Rows, right: tf.Tensor | Rows) -> tf.Tensor | Rows:
        with tf.device(self._devices[0]):
            return add(left, right)

    def _runs(self, nodes: range) -> list[range]:
        """The consecutive run of the nodes that each device gets."""
        if self._stages or not self._devices:
            return [nodes]
        mapping = Mapping.even(len(nodes), min(len(nodes), self.count))
        return [nodes[places.start : places.stop] for places in map(mapping.nodes, range(len(mapping.counts)))]

    def _each(self, runs: list[range], work: Callable[[int, int], T]) -> list[T]:
        """Returns `work(index of its run, node)` for each node, in order."""
        if len(runs) == 1:
            each = map if self.count == 1 or len(runs[0]) == 1 else self._side_by_side
            return list(each(functools.partial(work, 0), runs[0]))

        def on_device(index: int) -> list[T]:
            use_mirror(DeviceMirror(self._devices[index]) if index else None)
            try:
                with tf.device(self._devices[index]):
                    return [work(index, node) for node in runs[index]]
            finally:
                use_mirror(None)  # A model with stages may use this thread next.

        return [result for results in self._side_by_side(on_device, range(len(runs))) for result in results]

    def _side_by_side(self, compute: Callable[[int], T], indexes: Iterable[int]) -> Iterator[T]:
        """Yields in order, with a bounded number of results held."""
        # A node that waits for a busy stage leaves another stage idle, unless a further node is there to fill it.
        width = self.count + (PIPELINE_SLACK if self._stages and self._devices else 0)
        if width not in self._pools:
            self._pools[width] = ThreadPoolExecutor(width, thread_name_prefix="virtualflow-lane")
        running: deque[Future[T]] = deque()
        try:
            for index in indexes:
                running.append(self._pools[width].submit(compute, index))
                if len(running) > width:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        finally:
            wait(running)  # After an error, nothing may still be reading the weights.


@functools.cache
def _uuid(device: int) -> str:
    """Of one of TensorFlow's GPUs, as nvidia-smi gives it."""
    visible = tf.config.get_visible_devices("GPU")
    split = [gpu for gpu in visible for _ in tf.config.get_logical_device_configuration(gpu) or [None]]
    return f"GPU-{uuid.UUID(Gpu(int(split[device].name.rpartition(':')[2])).uuid)}"


@functools.lru_cache(256)
def _singles(nodes: range) -> tuple[range, ...]:
    return tuple(range(node, node + 1) for node in nodes)
