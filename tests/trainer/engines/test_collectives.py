"""TensorFlow's servers cannot be stopped, so the members run in a process of their own."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

from testbed.ports import free_port
from virtualflow.engines.collectives import CollectiveEngine
from virtualflow.errors import EngineError
from virtualflow.worker.mesh import Endpoint


def observe():
    variable = tf.Variable(1.0)
    # Its kernel counts the draws, and starts over if TensorFlow has to build the function again.
    draw = tf.function(lambda: tf.random.uniform([], seed=1))
    draws = [float(draw())]
    engines = [CollectiveEngine(worker, free_port(), on_hang=lambda: os._exit(1)) for worker in range(2)]
    members = [Endpoint(worker, "127.0.0.1", engine.port) for worker, engine in enumerate(engines)]
    bits = np.array([[1, 0x7FC00001, -(2**31)], [2, -1, 0x7F800000]], np.int32)  # Denormals, NaNs and -0.
    gathered, refusals = [], []

    def gather(rank):
        return np.array(engines[rank].all_gather(tf.constant(bits[rank].view(np.float32)))).view(np.int32).tolist()

    with ThreadPoolExecutor(2) as pool:
        for number in (1, 2):
            for engine in engines:
                engine.form(number, members)
            gathered += pool.map(gather, range(2))
            lonely = pool.submit(gather, 0)
            for engine in engines:
                engine.abort(number)
            refusals.append(isinstance(lonely.exception(), EngineError))
            draws.append(float(draw()))
    seen = {"whole": [rows == bits.tolist() for rows in gathered], "refusals": refusals, "draws": draws}
    return seen | {"variable": float(variable.assign_add(1))}


@pytest.fixture(scope="module")
def seen():
    command = [sys.executable, "-m", "tests.trainer.engines.test_collectives"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=180)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_bits_arrive_unchanged_also_in_a_group_formed_after_an_abort(seen):
    assert (seen["whole"], seen["refusals"]) == ([True] * 4, [True] * 2)


def test_forming_a_group_leaves_the_scripts_functions_and_variables_as_they_are(seen):
    assert len(set(seen["draws"])) == 3
    assert seen["variable"] == 2


if __name__ == "__main__":
    print(json.dumps(observe()), flush=True)
    os._exit(0)  # TensorFlow would wait for the aborted transfers.
