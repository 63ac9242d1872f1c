import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it tunes glibc")

THREADS_IN_TURN = """
import psutil
from concurrent.futures import ThreadPoolExecutor
from virtualflow.core.comm.heap import keep_freed_buffers

keep_freed_buffers()
before = psutil.Process().memory_info().rss
pools = [ThreadPoolExecutor(1) for _ in range(12)]
for pool in pools:
    pool.submit(lambda: len([b"x" * size for size in [100_000] * 200])).result()
print((psutil.Process().memory_info().rss - before) / 20e6)
"""


def buffers_kept(**environment):
    """Twelve threads each fill a buffer of 20 MB with records, and free it. Returns how many such stay in memory."""
    own = {name: value for name, value in os.environ.items() if not name.startswith(("MALLOC", "GLIBC"))}
    command = [sys.executable, "-c", THREADS_IN_TURN]
    return round(float(subprocess.check_output(command, env=own | environment, timeout=60)))


def test_freed_buffers_are_kept_but_do_not_pile_up_with_the_threads_that_used_them():
    assert 1 <= buffers_kept() <= 4


def test_a_setting_of_the_users_stays_and_leaves_ours_for_the_rest():
    assert buffers_kept(MALLOC_ARENA_MAX="16") == 12
