"""Sharing XLA's programs must never fail a compilation."""

import subprocess
import sys

SCRIPT = """
import resource, sys, time
from pathlib import Path
import tensorflow as tf
from virtualflow.backends.tensorflow import xla_cache

address = sys.argv[1]
(folder := Path(address, xla_cache.COMPILED_PROGRAMS)).mkdir()
with xla_cache.announcing(address):
    tf.config.list_physical_devices()
xla_cache.share(address, "kind")
doubled = tf.function(lambda x: 2 * x, autograph=False, jit_compile=True)

usual = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (100, usual[1]))  # No file has room for a program.
assert doubled(tf.ones(1)).numpy().tolist() == [2]
while not (folder / "kind").exists():
    time.sleep(0.01)
time.sleep(xla_cache.POLL_SECONDS)
resource.setrlimit(resource.RLIMIT_FSIZE, usual)
assert doubled(tf.ones(2)).numpy().tolist() == [2, 2]
while not any(folder.glob("*/*.pb")):
    time.sleep(0.01)
"""


def test_a_program_that_finds_no_room_still_runs_and_later_ones_are_shared(tmp_path):
    result = subprocess.run([sys.executable, "-c", SCRIPT, tmp_path], capture_output=True, text=True, timeout=120)

    assert result.returncode == 0, result.stderr
    [shared] = tmp_path.glob("*/kind/*")
    assert shared.suffix == ".pb" and shared.stat().st_size > 100
