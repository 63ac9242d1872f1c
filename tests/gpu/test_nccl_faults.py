"""The core's NCCL engine under faults. It runs on NumPy, so the sums are real and a process starts quickly."""

import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from testbed.local_job import NUMPY_SCRIPT, wait_for
from testbed.numpy_training.backend import numpy_backend
from testbed.numpy_training.stand_in_gpu import StandInGpu
from virtualflow.core.comm import nccl_engine, nccl_watchdog
from virtualflow.core.comm.connector import Connector
from virtualflow.core.cuda import driver
from virtualflow.core.errors import EngineError
from virtualflow_api.messages import Membership, WorkerConfig

pytestmark = pytest.mark.gpu

STARTS = "ncclCommInitRankConfig"


@pytest.fixture
def numpy_job(local_job, stand_in):
    def make(gpus, engine="nccl", **env):
        launcher = stand_in.launcher(gpus, ON_STAND_IN=1, **env)
        return local_job(script=NUMPY_SCRIPT, engine=engine, launcher=launcher)

    return make


def test_a_job_whose_nccl_stops_connecting_goes_on_through_the_host_with_the_same_bits(numpy_job, stand_in, tmp_path):
    fault = tmp_path / "unreachable"
    job = numpy_job(3, GPU_STAND_IN_NCCL_UNREACHABLE_WHILE=fault).start(3)
    assert job.wait_training(3).engine == "nccl"
    job.kill(lost := max(job.pids.keys() - {job.chief}))
    assert job.wait_training(3, without=[lost]).engine == "nccl", "a lost worker is no reason to give up"
    job.scale(2)
    job.wait_training(2)
    before = stand_in.counts(pid := job.pids[job.chief])[STARTS]

    fault.touch()
    job.scale(3)
    status = job.wait_training(3)
    assert status.engine == "tcp" and status.ledger.next_worker == 5, "no worker was replaced"
    assert "2 groups in a row (ncclCommInitRankConfig failed" in job.wait_condition("NcclUnused").message
    assert before < stand_in.counts(pid)[STARTS] <= before + 2

    fault.unlink()
    job.scale(2)
    assert job.wait_training(2).engine == "nccl"
    status = job.finish()
    words = [sys.executable, NUMPY_SCRIPT, "--epochs", str(status.step // 6)]
    assert subprocess.check_output(words, cwd=tmp_path, text=True).split()[-2] == status.digest


def test_a_local_job_on_several_gpus_says_that_it_could_use_nccl(numpy_job, stand_in):
    job = numpy_job(2, engine="zeromq").start(2)
    assert "--engine nccl" in job.wait_condition("NcclUnused").message
    assert job.wait_training(2).engine == "zeromq" and not stand_in.counts(job.pids[0])["ncclGetUniqueId"]
    job.finish()


def run_ranks(stand_in, scenario, size, **env):
    """Runs a function of this file in one process for each rank, and returns what each has printed."""
    members = [
        subprocess.Popen(
            [*stand_in.launcher(size, CUDA_VISIBLE_DEVICES=rank, **env), sys.executable, __file__, scenario.__name__],
            cwd=stand_in.folder,
            stdout=subprocess.PIPE,
        )
        for rank in range(size)
    ]
    try:
        return [json.loads(member.communicate(timeout=120)[0]) for member in members]
    finally:
        for member in members:
            member.kill()


def say(value):
    print(json.dumps(value), flush=True)
    os._exit(0)


def formed_engine(rank, size):
    engine = nccl_engine.NcclEngine(numpy_backend(StandInGpu()), lambda seconds: None, lambda: say("hung"))
    if rank == 0:
        Path("new").write_bytes(engine.invite())
        Path("new").rename("invitation")
    wait_for(Path("invitation").exists, "the invitation")
    engine.form(1, size, rank, Path("invitation").read_bytes())
    return engine


def wait_for_the_whole_gpu(rank):
    """Rank 1 ends, while rank 0 has a transfer under way and is in a call that waits for it."""
    engine = formed_engine(rank, 2)
    if rank == 0:
        engine.start([], [(1, 16, np.dtype(np.float32))])
        aborted = threading.Event()
        threading.Timer(0.3, lambda: (aborted.set(), engine.abort(1))).start()
        driver.call("cuCtxSynchronize")
        waited = aborted.is_set()
        with pytest.raises(EngineError) as caught:
            engine.wait()
        return [waited, str(caught.value)]


def test_an_abort_frees_a_thread_that_waits_for_the_gpu_outside_nccl(stand_in):
    assert run_ranks(stand_in, wait_for_the_whole_gpu, 2)[0] == [True, "the group was interrupted"]


def get_stuck_in_nccl(rank):
    engine, nccl_watchdog.ABORT_SECONDS = formed_engine(rank, 1), 0.2
    Path("stuck").touch()
    threading.Timer(0.3, engine.abort, [1]).start()
    engine.confirm()


def test_a_worker_whose_call_of_nccl_never_returns_exits_soon_after_the_interruption(stand_in):
    assert run_ranks(stand_in, get_stuck_in_nccl, 1, GPU_STAND_IN_NCCL_STUCK_WHILE="stuck") == ["hung"]


def start_one_of_eight(rank):
    """Leaves free what TensorFlow's pool would, and returns the error of a start for which no peer comes."""
    gpu = StandInGpu()
    pool = gpu.cuda.empty((8192 - int(os.environ["RESERVE"])) << 20, np.dtype(np.uint8))
    engine = nccl_engine.NcclEngine(numpy_backend(gpu), lambda seconds: time.sleep(0.05), lambda: say("hung"))
    nccl_engine.CONNECT_SECONDS = 1
    with pytest.raises(EngineError) as caught:
        engine.form(1, 8, rank, engine.invite())
    del pool
    return str(caught.value)


def test_the_memory_left_to_nccl_is_enough_for_eight_gpus_on_a_switch_only_with_fewer_channels(stand_in):
    from virtualflow.backends.tensorflow.memory_pools import RESERVE_MEGABYTES

    [as_nccl_would] = run_ranks(stand_in, start_one_of_eight, 1, RESERVE=RESERVE_MEGABYTES, NCCL_MAX_P2P_NCHANNELS=32)
    [ours] = run_ranks(stand_in, start_one_of_eight, 1, RESERVE=RESERVE_MEGABYTES)
    assert "out of memory" in as_nccl_would and "did not connect" in ours


def connect_as_a_pod(rank):
    """Returns the warnings for a peer on the same machine, and for one on another."""
    config = WorkerConfig(id=0, virtual_nodes=2, engine="tensorflow", outcome_path="")
    warnings = []
    for peer in ({}, {"nvlink": "another machine"}):
        connector = Connector(config, numpy_backend(StandInGpu()), Mock(), reporter := Mock(), Mock())
        own = connector.greeting()
        handshakes = {0: Mock(**own), 1: Mock(**own | {"nccl": own["nccl"] | {"uuid": "other"} | peer})}
        with pytest.raises(EngineError):
            connector.connect(Membership(), 1, handshakes, Mock(side_effect=EngineError("no peer is running")))
        warnings.append([call.args for call in reporter.warn.call_args_list])
    return warnings


def test_pods_on_one_machine_are_told_that_its_nvlink_is_unused(stand_in):
    [[[[reason, message]], apart]] = run_ranks(stand_in, connect_as_a_pod, 1, GPU_STAND_IN_NVLINK=1)
    assert (reason, apart) == ("NvLinkUnused", []) and "workers 0 and 1 are in one machine" in message
    assert run_ranks(stand_in, connect_as_a_pod, 1) == [[[], []]]


if __name__ == "__main__":
    say(globals()[sys.argv[1]](int(os.environ["CUDA_VISIBLE_DEVICES"])))
