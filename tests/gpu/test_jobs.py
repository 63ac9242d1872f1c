"""Jobs of real processes on the stand-in. It computes nothing, so tests/jobs shows the bits, on CPUs."""

import os
import re
import shutil
import signal
from pathlib import Path

import pytest

from testbed.local_job import virtualflow, wait_for

pytestmark = pytest.mark.gpu

SCRIPT = Path(__file__).with_name("paced_script.py")
STARTS = "ncclCommInitRankConfig"


def test_a_job_grows_loses_a_worker_while_nccl_starts_and_one_while_it_trains_and_completes(gpu_job, stand_in):
    # Without growth, TensorFlow takes its whole pool at once.
    env = {"GPU_STAND_IN_NCCL_START_SECONDS": 4, "TF_FORCE_GPU_ALLOW_GROWTH": "false"}
    job = gpu_job(4, env, script=SCRIPT).start(2)
    job.wait_training(2)
    survivors = job.pids
    before = stand_in.counts(survivors[0])[STARTS]
    assert before and not stand_in.counts(survivors[0])["starts_beyond_loopback"]

    job.scale(3)
    newcomer = job.wait(lambda status: status.other_workers, "a newcomer").other_workers[0].pid
    wait_for(lambda: stand_in.counts(newcomer)[STARTS], "NCCL to start")
    os.kill(newcomer, signal.SIGKILL)
    assert not stand_in.counts(newcomer)["nccl_transfers"], "it was killed too late"
    status = job.wait_training(3, without=[2])
    assert survivors.items() <= job.pids.items() and stand_in.counts(survivors[0])[STARTS] >= before + 2
    assert [(worker.devices, worker.engine) for worker in status.workers] == [("1 x GPU stand-in", "nccl")] * 3
    assert (status.devices, status.engine) == ("1 x GPU stand-in each", "nccl")
    assert "1 x GPU stand-in, over nccl" in virtualflow("status", job.folder.path).stdout
    assert stand_in.counts(survivors[0])["ncclSend"] > 2 * 3, "only the checks scattered"

    job.kill(chief := job.chief)
    job.scale(2)
    job.wait_training(2, without=[chief])
    status = job.finish()
    assert "WorkerSilent" not in job.events()
    assert {c.type for c in status.conditions if c.status == "True"} <= {"Complete", "WorkersReady", "Slow"}


def test_eight_workers_grow_and_shrink_though_nccl_starts_more_slowly_than_a_group_may_wait(gpu_job, stand_in):
    job = gpu_job(8, {"GPU_STAND_IN_NCCL_START_SECONDS": 18}, script=SCRIPT, silenceSeconds=15).start(8)
    job.wait_training(8)
    pid = job.pids[job.chief]
    before = stand_in.counts(pid)[STARTS]

    job.scale(5)
    status = job.wait_training(5)
    assert (status.resizes[-1].reason, status.engine) == ("Scaled", "nccl") and status.resizes[-1].pause_seconds >= 18
    counts = stand_in.counts(pid)
    assert counts[STARTS] == before + 1 == counts["ncclCommAbort"] + 1
    assert {resize.reason for resize in job.finish().resizes} == {"Scaled"}


@pytest.mark.parametrize(
    ("gpus", "env", "cause"),
    [(2, {"GPU_STAND_IN_NAME": "A100 MIG 1g.5gb"}, "worker 0 has a MIG slice"), (1, {}, "workers 0 and 1 share a GPU")],
)
def test_workers_between_which_nccl_cannot_work_use_the_host_and_say_why(gpu_job, stand_in, gpus, env, cause):
    job = gpu_job(gpus, env, script=SCRIPT).start(2)
    assert job.wait_training(2).engine == "tcp"
    assert cause in job.wait_condition("NcclUnused").message
    counts = stand_in.counts(job.pids[0])
    assert counts["cuLaunchKernel"] and not counts[STARTS]
    job.finish()


def test_an_nccl_that_cannot_start_is_explained_in_the_status(gpu_job):
    env = {"TF_FORCE_GPU_ALLOW_GROWTH": "false", "TF_DEVICE_MIN_SYS_MEMORY_IN_MB": 1536}  # TensorFlow's own reserve.
    job = gpu_job(2, env, script=SCRIPT).start(2)
    assert "out of memory" in job.wait_condition("NcclUnused").message
    assert job.wait_training(2).engine == "tcp"


def test_an_inexact_job_uses_nccls_all_reduce(gpu_job, stand_in):
    # It compiles with other flags, which the cache of programs would not notice.
    job = gpu_job(2, {"INEXACT": 1, "TF_XLA_FLAGS": ""}, script=SCRIPT).start(2)
    job.wait_training(2)
    assert stand_in.counts(job.pids[0])["ncclAllReduce"] >= 2
    job.finish()


def test_a_checkpoint_of_the_last_release_resumes_on_a_gpu(gpu_job):
    released = Path(__file__).parents[1] / "jobs"
    job = gpu_job(1, script=released / "format-1/train.py", virtual_nodes=2)
    shutil.copytree(released / "format-2", job.folder.path / "checkpoints", ignore=shutil.ignore_patterns("*.npz"))
    status = job.start(1).finish()
    assert (status.step, status.devices) == (20, "1 x GPU stand-in") and "resuming from step 13" in job.log(0)
    assert status.condition("NotReproducible").status == "True"


def test_an_audit_can_run_on_each_of_a_workers_gpus_and_knows_it_by_its_uuid(stand_in):
    """The stand-in's results are whatever its memory holds, so no audit's verdict can be tested on it."""
    code = (
        "import tensorflow as tf, virtualflow as vf; from virtualflow.core import runtime; vf.init()\n"
        "executor = runtime.current().executor\n"
        "for index, gpu in enumerate(executor.gpus()):\n"
        "    print(gpu, executor.on_device(index, lambda: tf.zeros([9]).device))"
    )
    done = stand_in.python(2, "-c", code)
    found = re.findall(r"^(GPU-[0-9a-f-]{36}) .*GPU:(\d)$", done.stdout, re.MULTILINE)
    assert [device for _, device in found] == ["0", "1"] and found[0][0] != found[1][0], done.stderr
