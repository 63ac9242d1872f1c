"""A member touches the memory for a snapshot beforehand."""

import mmap
import resource
from types import SimpleNamespace

import numpy as np
import pytest

from virtualflow.core.group import spare_memory
from virtualflow.core.group.spare_memory import SPARE_STATES, SpareMemory, large_sizes
from virtualflow.core.host import free_memory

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


def test_after_one_whole_iteration_it_touches_what_is_needed_and_no_more_and_changes_nothing(monkeypatch):
    monkeypatch.setattr(spare_memory, "free_bytes", lambda: 1 << 50)
    pool = after_a_newcomers_word(step_seconds=0.01)
    pool.memory[:6] = b"in use"

    pool.threads["spare-memory"]()

    needed = int(HEADROOM + SPARE_STATES * 8 * MEGABYTE)
    assert pool.memory[:6] == b"in use"
    assert pool.faults_in_writing(0, needed) < 50 < pool.faults_in_writing(needed, needed + MEGABYTE)


def test_touching_stops_when_memory_runs_short(monkeypatch):
    pool, free = after_a_newcomers_word(step_seconds=0.01), iter([1 << 50, MEGABYTE, MEGABYTE])
    monkeypatch.setattr(spare_memory, "free_bytes", lambda: next(free))
    monkeypatch.setattr(spare_memory, "PIECES_PER_LOOK", 4)

    pool.threads["spare-memory"]()
    pool.threads["buffers"]()  # Touching them would fail the test.

    assert pool.faults_in_writing(0, 4 * MEGABYTE) < 50 < pool.faults_in_writing(4 * MEGABYTE, 5 * MEGABYTE)


V2 = {"memory.max": 900, "memory.current": 800, "memory.stat": "anon 7\ninactive_file 50\n"}
V1 = {"memory.limit_in_bytes": 900, "memory.usage_in_bytes": 800, "memory.stat": "total_inactive_file 50\n"}


@pytest.mark.parametrize(
    ("own", "folders", "free"),
    [
        ("0::/", {"": V2}, 150),
        ("0::/pod/trainer", {"pod": V2, "pod/trainer": V2 | {"memory.max": "max"}}, 150),
        ("5:cpu:/\n4:memory:/unseen\n0::/", {"memory": V1}, 150),
        ("0::/", {"": V2 | {"memory.max": 9000}}, 500),
        ("0::/", {}, 500),
    ],
)
def test_free_memory_is_the_least_that_the_machine_and_any_limit_leave(tmp_path, monkeypatch, own, folders, free):
    (tmp_path / "own").write_text(own)
    for folder, files in folders.items():
        (tmp_path / folder).mkdir(exist_ok=True)
        for name, text in files.items():
            (tmp_path / folder / name).write_text(f"{text}\n")
    monkeypatch.setattr(free_memory, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(free_memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(free_memory.psutil, "virtual_memory", lambda: SimpleNamespace(available=500))

    assert free_memory.free_bytes() == free
