"""A member touches the memory for a snapshot beforehand."""

import mmap
import resource
from types import SimpleNamespace

import numpy as np
import pytest

from virtualflow.core.group.spare_memory import SPARE_STATES, SpareMemory, large_sizes

MEGABYTE = 1 << 20
HEADROOM = 4 * MEGABYTE


class Pool:
    """Hands out one fresh mapping from its start, and runs threads only when told to."""

    def __init__(self):
        self.memory = mmap.mmap(-1, 64 * MEGABYTE, mmap.MAP_PRIVATE)
        self.memory.madvise(mmap.MADV_NOHUGEPAGE)
        self.used, self.seconds, self.threads = 0, 0.0, {}
        self.backend = SimpleNamespace(take_pool_headroom=lambda: HEADROOM)

    def allocate(self, size):
        self.used += size
        return memoryview(self.memory)[self.used - size : self.used]

    def now(self):
        return self.seconds

    def start_thread(self, name, work, background=False):
        assert name not in self.threads
        self.threads[name] = work

    def faults_in_writing(self, start, stop):
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        np.frombuffer(self.memory, np.uint8)[start:stop] = 1
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before


def after_a_newcomers_word(step_seconds):
    pool, state = Pool(), {"weights": [np.empty(2 * MEGABYTE, np.uint8)] * 4, "bias": np.empty(8)}
    spare = SpareMemory(pool, pool, pytest.fail)
    spare.between_iterations()
    spare.want(large_sizes(state))
    spare.between_iterations()
    assert list(pool.threads) == ["buffers"]
    for _ in range(4):
        pool.seconds += step_seconds
        spare.between_iterations()
    return pool


def test_steps_that_outlast_the_copy_need_no_spare_memory():
    assert after_a_newcomers_word(step_seconds=1).used == 0


def test_after_one_whole_iteration_it_touches_what_is_needed_and_no_more_and_changes_nothing():
    pool = after_a_newcomers_word(step_seconds=0.01)
    pool.memory[:6] = b"in use"

    pool.threads["spare-memory"]()

    needed = int(HEADROOM + SPARE_STATES * 8 * MEGABYTE)
    assert pool.memory[:6] == b"in use"
    assert pool.faults_in_writing(0, needed) < 50 < pool.faults_in_writing(needed, needed + MEGABYTE)
