"""The engine by itself, in three processes, each of which runs this file."""

import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from testbed.local_job import wait_for
from virtualflow.backends.tensorflow.devices import TensorFlowDevices
from virtualflow.backends.tensorflow.memory_pools import leave_room_for_nccl
from virtualflow.backends.tensorflow.tensors import TensorFlowTensors
from virtualflow.core.backend import Backend
from virtualflow.core.comm import nccl_engine
from virtualflow.core.comm.nccl_exchange import NcclExchange
from virtualflow.core.errors import EngineError
from virtualflow.core.mapping.mapping import Mapping

pytestmark = pytest.mark.gpu

BITS = np.resize(np.array([1, 0x7FC00001, -(2**31), -1, 0x7F800000], np.int32), 16)  # A denormal, NaNs and -0.


def observe(rank):
    leave_room_for_nccl()
    backend = Backend(TensorFlowTensors(), TensorFlowDevices(), dict)
    engine, seen = nccl_engine.NcclEngine(backend, lambda seconds: None, lambda: os._exit(1)), {}

    def meet(name, value=b""):
        Path(f"{name}.new.{rank}").write_bytes(value)
        Path(f"{name}.new.{rank}").rename(f"{name}.{rank}")
        wait_for(lambda: all(Path(f"{name}.{other}").exists() for other in range(3)), name)
        return Path(f"{name}.0").read_bytes()

    def form(number):
        engine.form(number, 3, rank, meet(f"group{number}", engine.invite()))
        return NcclExchange(engine, backend, Mapping([1, 1, 1]), rank, lambda: None)

    def error_of(work):
        try:
            work()
        except EngineError as error:
            return str(error)

    exchange = form(1)
    exchange.check()
    rows = engine.all_gather(tf.constant((BITS + rank).view(np.float32)))
    seen["whole"] = np.array_equal(np.array(rows).view(np.int32), [BITS, BITS + 1, BITS + 2])
    seen["words"] = engine.confirm([rank, 2**40])

    # Rank 2 is dead, and only rank 0 is told. Rank 1's transfer ends well, and its words' buffer holds the last ones.
    if rank == 0:
        threading.Timer(1, engine.abort, [1]).start()
    if rank < 2:
        seen["stale"] = error_of(lambda: exchange.sum([[tf.zeros([16])]], [rank, 2**40]))

    # Rank 2 dies before NCCL has started. Python's other threads must go on, the agent's among them.
    invitation = meet("group2", engine.invite())
    if rank < 2:
        threading.Timer(0.5, engine.abort, [2]).start()
        seen["start"] = error_of(lambda: engine.form(2, 3, rank, invitation))

    invitation = meet("group3", engine.invite())
    if rank == 0:
        nccl_engine.CONNECT_SECONDS, limit = 0.5, nccl_engine.CONNECT_SECONDS
        seen["limit"] = error_of(lambda: engine.form(3, 3, rank, invitation))
        nccl_engine.CONNECT_SECONDS = limit

    exchange = form(4)
    engine.abort(3)
    time.sleep(0.1)
    seen["afterwards"] = error_of(exchange.check)
    return seen


def test_bits_arrive_whole_and_no_fault_gives_a_stale_result_or_a_wait_without_end(stand_in):
    def start(rank):
        command = [*stand_in.launcher(3, CUDA_VISIBLE_DEVICES=rank), sys.executable, __file__, str(rank)]
        return subprocess.Popen(command, cwd=stand_in.folder, stdout=subprocess.PIPE)

    members = list(map(start, range(3)))
    try:
        seen = [json.loads(member.communicate(timeout=300)[0]) for member in members]
    finally:
        for member in members:
            member.kill()

    words = [[rank, 2**40] for rank in range(3)]
    assert [(own["whole"], own["words"], own["afterwards"]) for own in seen] == [(True, words, None)] * 3
    assert stand_in.counts(members[1].pid)["stale_results"] == 2
    assert [own["stale"] for own in seen[:2]] == [
        "the group was interrupted",
        "another member left in the middle of the exchange",
    ]
    assert [own["start"] for own in seen[:2]] == ["the group was interrupted"] * 2
    assert seen[0]["limit"] == "NCCL did not connect to the other workers within 0.5 s"


if __name__ == "__main__":
    print(json.dumps(observe(int(sys.argv[1]))))
