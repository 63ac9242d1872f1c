"""What GPUs would do, on logical CPU devices."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from testbed.local_job import wait_for
from testbed.reference import STEPS_PER_EPOCH, finish_undisturbed, plain_losses
from tests.harness.manual import ROOT

pytestmark = pytest.mark.slow


def test_workers_with_two_devices_leave_the_weights_of_plain_python(local_job):
    job = local_job(engine="tensorflow", env={"AS_ON_GPUS": "1"}).start(5)
    job.wait_training(5, steps=7)
    assert "2 devices but 1 virtual node" in job.wait_condition("IdleDevices").message

    job.arm("exchange", victim := job.chief)
    assert job.wait_fired("exchange") == victim
    job.scale(4)
    job.wait_training(4, without=[victim], steps=7)
    job.wait(lambda status: status.condition("IdleDevices").status == "False", "the warning to go")
    finish_undisturbed(job)

    # The second device's nodes ran there, on its own copies of the weights.
    for worker in job.pids:
        assert {tuple(places) for places in job.notes("place")[worker]} == {("CPU:0", "CPU:0"), ("CPU:1", "CPU:1")}


def test_an_inexact_job_keeps_its_batches_and_equal_workers_through_a_kill(local_job):
    job = local_job(engine="tensorflow", env={"INEXACT": "1"}).start(3)
    job.wait_training(3)
    job.arm("exchange", victim := job.chief)
    assert job.wait_fired("exchange") == victim
    job.scale(2)
    job.wait_training(2, without=[victim], steps=STEPS_PER_EPOCH)  # Otherwise it might stop after its first epoch.
    (job.control / "linger").touch()
    job.slow(False)
    wait_for(lambda: sum(map(len, job.notes("result").values())) >= 2, "both workers' results")

    [first], [second] = job.notes("result").values()
    assert first == second
    np.testing.assert_allclose(first["loss"][:2], plain_losses()[:2], rtol=1e-3)


def test_a_pipeline_has_the_same_bits_on_two_workers_of_two_devices_and_on_one(local_job):
    job = local_job(engine="tensorflow", env={"STAGES": "1"}).start(2)
    job.wait_training(2, steps=7)
    job.scale(1)
    job.wait_training(1, steps=7)
    job.scale(2)
    job.wait_training(2, steps=7)
    finish_undisturbed(job)
    [homes] = job.notes("homes")[job.chief]
    assert homes == sorted(homes) and set(homes) == {"0", "1"}


def test_compiled_steps_keep_their_bits_through_resizes_and_on_fewer_cores(local_job):
    env = {"XLA": "1", "TF_CPP_VMODULE": "device_executable_persistor=2", "TF_CPP_MIN_LOG_LEVEL": "0"}
    job = local_job(env=env).start(2)
    job.wait_training(2, steps=7)
    job.kill(lost := job.chief)
    job.wait_training(2, without=[lost], steps=7)
    job.scale(1)
    job.wait_training(1, steps=7)
    status = job.finish()

    newcomer = job.log(2)
    assert re.search(rf"took \d+ compiled program\(s\) from worker {1 - lost}", newcomer)
    assert newcomer.count("Loading cached entry") >= 2 and newcomer.count("XlaSerializedCacheEntry saved") <= 1
    assert job.notes("compiled")[job.chief] == [[True]]
    plain = subprocess.run(
        [
            "taskset",
            "-c",
            str(min(os.sched_getaffinity(0))),
            *job.command,
            f"--epochs={status.step // STEPS_PER_EPOCH}",
        ],
        env=os.environ | job.env,
        cwd=job.path,
        capture_output=True,
        text=True,
    )
    digests, losses = zip(*map(str.split, plain.stdout.splitlines()), strict=True)
    assert digests[-1] == status.digest
    assert float(losses[-1]) < float(losses[0])


def test_an_audited_jobs_newcomer_compiles_its_own_programs_and_no_worker_leaves_a_temporary_file(local_job, tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    job = local_job(env={"XLA": "1", "AUTOGRAPH": "1", "TMPDIR": str(temporary)}, audit={"everySteps": 100}).start(1)
    job.wait_training(1)
    job.scale(2)
    members = job.wait_training(2).membership.members
    assert all(any(Path(member.address).glob("__autograph_generated*")) for member in members)
    job.kill(lost := job.chief)
    job.scale(1)
    job.wait_training(1, without=[lost])
    job.finish()

    assert job.notes("compiled")[job.chief] == [[True]] and "compiled program" not in job.log(1)
    assert not list(temporary.rglob("__autograph*")) and not any(Path(member.address).exists() for member in members)


def test_a_worker_that_was_given_a_gpu_never_trains_on_the_cpu(local_job):
    job = local_job(launcher=["env", "CUDA_VISIBLE_DEVICES=99"])
    status = job.start(1).finish(code=1)

    failed = status.condition("Failed")
    assert (failed.reason, status.step, status.ledger.next_worker) == ("GpuUnusable", 0, 1)
    assert re.search("NVIDIA's driver is missing or has no GPU for it: .*(libcuda|cuInit)|without CUDA", failed.message)


def test_the_check_of_gpus_fails_without_one():
    done = subprocess.run([sys.executable, "-m", "benchmarks.devices"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 2 and "There is no GPU to use" in done.stderr
