"""Touching the memory that a grow will need, before it is needed.

While a member keeps a snapshot for a newcomer, its update writes a whole state elsewhere, and it keeps the sums since.
The first touch of a page costs ten times as much as a copy into it, and would all fall into one step.
"""

import ctypes
import itertools
import mmap
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import psutil

from virtualflow.core import codec
from virtualflow.core.codec import Tree
from virtualflow.core.executor import Executor
from virtualflow.core.host.clock import Clock
from virtualflow.core.host.free_memory import free_bytes

SPARE_STATES = 1.5
"""With Adam, this is a snapshot and the sums of a step and a half."""
COPIED_BYTES_PER_SECOND = 400e6
"""A snapshot is kept only until the newcomer has loaded it. If that is before the next update, it costs no memory."""
LEAST_BYTES = 1 << 20
PIECE_BYTES = 1 << 20
"""The process cannot map or unmap memory while a piece is being touched."""
PIECES_PER_LOOK = 32
"""Free memory is looked at again and again, since other workers on the machine touch theirs at the same time."""
_MADV_POPULATE_WRITE = 23


def large_sizes(state: Tree) -> list[int]:
    """Returns the bytes in each large array that training changes."""
    sizes = (leaf.nbytes for _, leaf in codec.leaves(state) if isinstance(leaf, np.ndarray))
    return [size for size in sizes if size >= LEAST_BYTES]


class SpareMemory:
    """Touches the engine's buffers, and more of the framework's pool, from threads of its own."""

    def __init__(self, executor: Executor, clock: Clock, touch_buffers: Callable[[], None]) -> None:
        self._executor, self._clock, self._touch_buffers = executor, clock, touch_buffers
        self._wanted: Sequence[int] = ()
        self._measuring_since: float | None = None

    def touch_buffers(self) -> None:
        def touch() -> None:
            if _has_room():
                self._touch_buffers()

        self._clock.start_thread("buffers", touch, background=True)

    def want(self, sizes: Sequence[int]) -> None:
        """Asks for room for a snapshot whose large arrays have these sizes. Any thread may call this."""
        self.touch_buffers()
        self._wanted = sizes

    def between_iterations(self) -> None:
        """Starts to touch what is wanted, once a whole iteration has shown how much training itself needs."""
        if not (self._wanted and (take_headroom := self._executor.backend.take_pool_headroom)):
            return
        headroom, now, since = take_headroom(), self._clock.now(), self._measuring_since
        if since is None:
            self._measuring_since = now
            return
        sizes, self._wanted, self._measuring_since = self._wanted, (), None
        if now - since < sum(sizes) / COPIED_BYTES_PER_SECOND:
            spans = self._next_in_pool(sizes, headroom + SPARE_STATES * sum(sizes))
            # At a low priority it would not be done in time where training fills the cores.
            self._clock.start_thread("spare-memory", partial(_populate, spans))

    def _next_in_pool(self, sizes: Sequence[int], total: float) -> list[range]:
        """Returns the addresses that the pool would give to arrays of these sizes, in turn, up to a total.

        The arrays are freed at once, or training would have to take other memory while they are being touched.
        """
        arrays, each_size = [], itertools.cycle(sizes)
        while total > 0:
            arrays.append(np.asarray(self._executor.allocate(next(each_size))))
            total -= arrays[-1].nbytes
        return [range(array.ctypes.data, array.ctypes.data + array.nbytes) for array in arrays]


def _has_room() -> bool:
    """Tells whether this worker would fit in once more.

    The pool never gives pages back, and training, checkpoints and a newcomer on this machine need others.
    """
    return free_bytes() > psutil.Process().memory_info().rss


def _populate(spans: Sequence[range]) -> None:
    """Has the kernel back these addresses with pages, which changes none that is in use, while there is room.

    A kernel before Linux 5.14 refuses, and that costs only time later.
    """
    madvise = ctypes.CDLL(None).madvise  # Unlike `mmap.madvise`, this lets other threads run.
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    pieces = (
        (start, min(PIECE_BYTES, span.stop - start))
        for span in spans
        for start in range(span.start - span.start % mmap.PAGESIZE, span.stop, PIECE_BYTES)
    )
    for count, (start, size) in enumerate(pieces):
        if count % PIECES_PER_LOOK == 0 and not _has_room():
            return
        madvise(start, size, _MADV_POPULATE_WRITE)
