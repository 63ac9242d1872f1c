"""A member touches the memory for a snapshot beforehand."""

import mmap
import resource
from types import SimpleNamespace

import numpy as np

from virtualflow.core.group.spare_memory import SPARE_STATES, SpareMemory, large_sizes

MEGABYTE = 1 << 20
HEADROOM = 4 * MEGABYTE


class Pool:
    """Hands out one fresh mapping from its start, and runs threads only when told to."""

    def __init__(self):
        self.memory = mmap.mmap(-1, 64 * MEGABYTE, mmap.MAP_PRIVATE)
        self.memory.madvise(mmap.MADV_NOHUGEPAGE)
        self.used, self.threads = 0, []
        self.backend = SimpleNamespace(take_pool_headroom=lambda: HEADROOM)

    def allocate(self, size):
        self.used += size
        return memoryview(self.memory)[self.used - size : self.used]

    def start_thread(self, name, work):
        self.threads.append(work)

    def faults_in_writing(self, start, stop):
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        np.frombuffer(self.memory, np.uint8)[start:stop] = 1
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before


def test_after_one_whole_iteration_it_touches_what_is_needed_and_no_more_and_changes_nothing():
    pool, state = Pool(), {"weights": [np.empty(2 * MEGABYTE, np.uint8)] * 4, "bias": np.empty(8)}
    spare = SpareMemory(pool, pool)
    spare.between_iterations()
    spare.want(large_sizes(state))
    spare.between_iterations()
    assert not pool.threads
    for _ in range(4):
        spare.between_iterations()
    [touch] = pool.threads
    pool.memory[:6] = b"in use"

    touch()

    needed = int(HEADROOM + SPARE_STATES * 8 * MEGABYTE)
    assert pool.memory[:6] == b"in use"
    assert pool.faults_in_writing(0, needed) < 50 < pool.faults_in_writing(needed, needed + MEGABYTE)
