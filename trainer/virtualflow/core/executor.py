"""Running a worker's virtual nodes: side by side on CPU cores, in turn on each GPU, or through a pipeline of stages."""

import contextlib
import functools
import operator
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np

from virtualflow.core import summands
from virtualflow.core.backend import Backend, Tensor
from virtualflow.core.codec import Tree
from virtualflow.core.cuda.driver import Gpu
from virtualflow.core.mapping.mapping import Mapping
from virtualflow.core.mapping.tally import Tally, pairing
from virtualflow.core.mapping.tree import fold
from virtualflow.core.summands import Rows
from virtualflow.core.task import Summands

T = TypeVar("T")

Offer = Callable[[int, dict[int, Tensor]], None]
"""Takes the index of one of a worker's blocks, and some of its vectors by their place. It raises nothing."""

Listener = Callable[[dict[int, Tensor]], None]
"""Takes some of a virtual node's vectors by their place. It may be called from any thread, and more than once."""

PIPELINE_SLACK = 2
"""A node that waits for a busy stage leaves another stage idle, unless so many further nodes are there to fill it."""

_MEGABYTE = 1 << 20
_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def current_listener() -> Listener | None:
    """Returns what takes gradient buckets from the virtual node that this thread runs, if they can leave early.

    A back end calls the listener from its gradient hooks. The node still returns all its vectors in the end.
    """
    return _listener.get()


class Executor:
    """Runs virtual nodes on a back end's devices, and adds up their results in the order of `mapping.tree`.

    Each of its threads runs one virtual node at a time. With several devices, each has one thread. Otherwise the
    back end says how many threads share the one device.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.exact = backend.exact
        self.has_gpus = backend.devices.cuda is not None
        self._tensors, self._devices = backend.tensors, backend.devices
        self._has_several = self._devices.count > 1
        self.count = self._devices.count if self._has_several else self._devices.threads
        """How many virtual nodes run side by side."""
        self._add = functools.partial(summands.add, backend.tensors)
        self._stages = 0
        self._pools: dict[int, ThreadPoolExecutor] = {}
        os.register_at_fork(after_in_child=self._pools.clear)

    @contextlib.contextmanager
    def through(self, stages: int) -> Iterator[None]:
        """Surrounds the work on a model with stages, each of whose virtual nodes passes through all the devices."""
        before, self._stages = self._stages, stages
        try:
            yield
        finally:
            self._stages = before

    def finish(self) -> None:
        """Waits for the devices. A call returns before a GPU has done its work, which a clock must not miss."""
        self._devices.synchronize()

    def map(self, compute: Callable[[int], T], nodes: range) -> list[T]:
        """Returns `compute(node)` for each node, in order."""
        return self._each(self._runs(nodes), lambda _, node: compute(node))

    def sums(
        self,
        compute: Callable[[int], Summands],
        nodes: range,
        virtual_nodes: int,
        offer: Offer | None = None,
        in_place: bool = False,
    ) -> list[Summands]:
        """Returns the sum of each block of the tree that `nodes` hold whole, or one sum of all if it need not be exact.

        Each dense vector goes to `offer` as soon as it is whole, which may be during the last nodes' backward passes.
        If `in_place`, the nodes' vectors may be overwritten.
        """
        if len(nodes) == 1 and not offer:
            return [compute(nodes[0])]
        if in_place and self.exact and self.count == 1 and not offer:  # Nothing comes out of order, or needs freeing.
            return self._sums_in_turn(compute, nodes, virtual_nodes)
        runs = self._runs(nodes)
        own = [pairing(_singles(run), virtual_nodes, self.exact) for run in runs]
        joint = pairing(tuple(top for pairs in own for top in pairs.tops), virtual_nodes, self.exact)
        sums: dict[range, dict[int, Any]] = {block: {} for block in joint.tops}

        def keep(block: range, parts: dict[int, Any]) -> None:
            sums[block] |= parts
            if offer:
                offer(joint.tops.index(block), {i: part for i, part in parts.items() if not isinstance(part, Rows)})

        def bring_home(block: range, parts: dict[int, Any]) -> None:
            home.put(block, dict(zip(parts, self._devices.bring_home(list(parts.values())), strict=True)))

        # Each device adds up its own run of nodes as far as it can, and the first device does the rest.
        home = Tally(joint.partners, self._add_at_home if len(runs) > 1 else self._add, keep)
        add = self._add_in_place if in_place else self._add
        tallies = [Tally(pairs.partners, add, bring_home if i else home.put) for i, pairs in enumerate(own)]
        # Only a node that nothing follows on its thread gains by handing its gradients over early.
        last = self.count if len(runs) == 1 else int(self.has_gpus)

        def add_node(index: int, node: int) -> None:
            taken: set[int] = set()

            def take(parts: dict[int, Any]) -> None:
                fresh = {place: part for place, part in parts.items() if place not in taken}
                taken.update(fresh)
                parts.clear()  # This lets each be freed once it has been added.
                tallies[index].put(range(node, node + 1), fresh)

            token = _listener.set(take if offer and node >= runs[index].stop - last else None)
            try:
                results = dict(enumerate(compute(node)))
            finally:
                _listener.reset(token)
            take(results)

        self._each(runs, add_node)
        return [[parts[place] for place in range(len(parts))] for parts in sums.values()]

    def to_tree(self, sums: Summands) -> Tree:
        """Returns sums as arrays in host memory."""
        return summands.to_tree(self._tensors, sums)

    def from_tree(self, tree: Tree) -> Summands:
        """Undoes `to_tree`."""
        return summands.from_tree(self._tensors, tree)

    def is_finite(self, sums: Summands) -> bool:
        """Looks only at the first vector, which holds the loss and what the backward pass makes last."""
        return self._tensors.is_finite(sums[0])

    def allocate(self, size: int) -> memoryview:
        """Returns host memory for a peer's answer. The framework may keep a pool, which saves faulting pages in."""
        if size < _MEGABYTE:
            return memoryview(bytearray(size))
        return self._tensors.empty_on_host((-(-size // _MEGABYTE), _MEGABYTE), np.dtype(np.uint8))[1].data[:size]

    def gpus(self) -> list[str | None]:
        """Returns the UUID of each device that runs virtual nodes by itself, or None for one that is no GPU.

        Stages use several devices for one node, so they count as one device that cannot be named.
        """
        if self._stages and self._has_several:
            return [None]
        cuda = self._devices.cuda
        return [_uuid(cuda.ordinal(device)) if cuda else None for device in range(self._devices.count)]

    def device_of(self, node: int, nodes: range) -> int:
        """Returns which of the devices runs `node`, when the worker has `nodes`."""
        return next(index for index, run in enumerate(self._runs(nodes)) if node in run)

    def following(self, node: int, nodes: range) -> range:
        """Returns those of the worker's `nodes` that the same thread is sure to run after `node`."""
        if node not in nodes or self._stages or (self.count > 1 and not self._has_several):
            return range(0)
        return range(node + 1, next(run for run in self._runs(nodes) if node in run).stop)

    def on_device(self, device: int, work: Callable[[], T]) -> T:
        """Returns the result of `work`, run on one of the devices as a virtual node would be."""
        if not device:
            return work()
        [result] = self._each([range(0)] * device + [range(1)], lambda *_: work())
        return result

    def warm(self, work: Callable[[], object]) -> None:
        """Runs `work` once on each device."""
        self.map(lambda _: work(), range(self._devices.count))

    def idleness(self, nodes: range) -> str | None:
        """Returns a warning if these virtual nodes leave some of the devices without work."""
        devices = self._devices.count
        if not self._has_several or (self._stages or len(nodes)) >= devices:
            return None
        if self._stages:
            return (
                f"A worker has {devices} devices but the model {self._stages} stages, so the rest stand "
                "idle. Give each worker as many GPUs as there are stages, and the job more workers."
            )
        return (
            f"A worker has {devices} devices but {len(nodes)} virtual node(s), so the rest stand idle. "
            "Give the job no more GPUs than virtual nodes."
        )

    def _add_in_place(self, left: Tensor | Rows, right: Tensor | Rows) -> Tensor | Rows:
        return self._add(left, right) if isinstance(left, Rows) else operator.iadd(left, right)

    def _sums_in_turn(self, compute: Callable[[int], Summands], nodes: range, virtual_nodes: int) -> list[Summands]:
        """Takes each vector up all the levels that a node completes before the next, while it is still in the cache."""
        add_lazily = functools.partial(map, self._add_in_place)
        stack: list[tuple[range, Any]] = []
        for single in _singles(nodes):
            stack = fold([*stack, (single, compute(single.start))], virtual_nodes, add_lazily)
            stack[-1] = stack[-1][0], list(stack[-1][1])
        return [sums for _, sums in stack]

    def _add_at_home(self, left: Tensor | Rows, right: Tensor | Rows) -> Tensor | Rows:
        with self._devices.using(0):
            return self._add(left, right)

    def _runs(self, nodes: range) -> list[range]:
        """Returns the consecutive run of the nodes that each device gets."""
        if self._stages or not self._has_several:
            return [nodes]
        mapping = Mapping.even(len(nodes), min(len(nodes), self.count))
        return [nodes[places.start : places.stop] for places in map(mapping.nodes, range(len(mapping.counts)))]

    def _each(self, runs: list[range], work: Callable[[int, int], T]) -> list[T]:
        """Returns `work(index of its run, node)` for each node, in order."""
        if len(runs) == 1:
            each = map if self.count == 1 or len(runs[0]) == 1 else self._side_by_side
            return list(each(functools.partial(work, 0), runs[0]))

        def on_device(index: int) -> list[T]:
            with self._devices.using(index):
                return [work(index, node) for node in runs[index]]

        return [result for results in self._side_by_side(on_device, range(len(runs))) for result in results]

    def _side_by_side(self, compute: Callable[[int], T], indexes: Iterable[int]) -> Iterator[T]:
        """Yields the results in order, and holds only a bounded number of them."""
        width = self.count + (PIPELINE_SLACK if self._stages and self._has_several else 0)
        if width not in self._pools:
            self._pools[width] = ThreadPoolExecutor(width, thread_name_prefix="virtualflow-executor")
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
def _uuid(ordinal: int) -> str:
    """Returns a GPU's UUID in the form that nvidia-smi prints."""
    return Gpu(ordinal).label


@functools.lru_cache(256)
def _singles(nodes: range) -> tuple[range, ...]:
    return tuple(range(node, node + 1) for node in nodes)
