"""XLA loads the programs that another process has compiled."""

import os
import subprocess
import sys

import tensorflow as tf

import virtualflow as vf
from virtualflow.backends.tensorflow.step.functions.xla import call_compiled
from virtualflow.core import runtime

SCRIPT = """
import pickle, resource, sys
from pathlib import Path
import tensorflow as tf
from virtualflow.backends.tensorflow import xla_cache

with xla_cache.keeping_programs(True) as programs:
    tf.config.list_physical_devices()
if is_newcomer := (passed := Path(sys.argv[1])).exists():
    programs.adopt(pickle.loads(passed.read_bytes()))

usual = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (100, usual[1]))  # No file has room for a program.
doubled = tf.function(lambda x: 2 * x, autograph=False, jit_compile=True)
for length in range(1, 3 + is_newcomer):
    assert doubled(tf.ones(length)).numpy().tolist() == [2] * length
resource.setrlimit(resource.RLIMIT_FSIZE, usual)

exported = programs.export(1 << 30)
assert len(exported) == 2 + is_newcomer
assert len(programs.export(sum(map(len, exported.values())) - 1)) == len(exported) - 1
passed.write_bytes(pickle.dumps(exported))
"""


def test_a_newcomer_compiles_only_the_programs_that_it_was_not_given_and_needs_no_disk(tmp_path):
    def loaded_and_compiled():
        env = os.environ | {"TF_CPP_VMODULE": "device_executable_persistor=2", "TF_CPP_MIN_LOG_LEVEL": "0"}
        command = [sys.executable, "-c", SCRIPT, tmp_path / "programs"]
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
        return done.stderr.count("Loading cached entry"), done.stderr.count("XlaSerializedCacheEntry saved")

    assert loaded_and_compiled() == (0, 2)
    assert loaded_and_compiled() == (2, 1)


def test_a_large_program_can_be_received_while_a_step_is_traced(monkeypatch):
    vf.init()
    buffers = []
    monkeypatch.setattr(runtime, "take_programs", lambda: buffers.append(runtime.current().executor.allocate(1 << 24)))
    tf.function(lambda: call_compiled(lambda: tf.ones(1)), autograph=False).get_concrete_function()
    assert list(map(len, buffers)) == [1 << 24]
