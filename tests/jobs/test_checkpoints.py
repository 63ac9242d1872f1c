import re
import shutil
from pathlib import Path

import fsspec
import h5py
import numpy as np
import pytest

from testbed.local_job import NUMPY_SCRIPT, virtualflow
from testbed.reference import finish_undisturbed
from virtualflow_cli.stored_run import find_run


@pytest.mark.slow
def test_with_every_worker_lost_the_job_resumes_from_the_last_whole_checkpoint(local_job):
    job = local_job(script=NUMPY_SCRIPT).start(1)
    job.wait_training(1)
    job.kill(0)
    assert "no checkpoint" in job.wait_condition("StartedOver").message

    for size in (2, 1):
        job.scale(size)
        step = job.wait_training(size).resizes[-1].step
        job.wait(lambda status, step=step: status.checkpoint_step == step, "the resize's checkpoint")
    grown = job.status.resizes[-2].step
    newest = max((job.folder.path / "checkpoints").iterdir())
    newest.write_bytes(newest.read_bytes()[:100_000])
    job.kill(*job.pids)
    job.scale(2)

    assert newest.name in job.wait_condition("CheckpointDamaged").message
    job.wait_training(2, without=[1])
    finish_undisturbed(job)
    assert min(job.notes("step")[worker][0] for worker in job.pids) == grown + 1


@pytest.mark.slow
def test_the_record_keeps_the_steps_from_before_a_grow_though_the_worker_that_took_them_is_killed(local_job):
    job = local_job(script=NUMPY_SCRIPT).start(1)
    job.wait_training(1)
    job.scale(2)
    grown = job.wait_training(2).resizes[-1].step
    job.kill(0)
    job.wait_training(2, without=[0])
    status = finish_undisturbed(job)

    assert grown > 0 and job.notes("step")[1][0] > 1
    assert sorted(find_run(str(job.folder.path)).steps.read(0).records) == list(range(1, status.step + 1))


@pytest.mark.slow
def test_another_script_stops_at_a_checkpoint_unless_told_to_resume_always(local_job):
    job = local_job(arguments=["--epochs", 2])
    first = job.start(slow=False).finish().digest
    files = sorted((job.folder.path / "checkpoints").iterdir())
    assert job.start(slow=False).finish().digest == first
    assert list(job.notes("step")) == [0]

    job.command[-1] = "4"
    failed = job.start(slow=False).finish(code=1).condition("Failed")
    assert failed.reason == "CheckpointMismatch" and "in: arguments" in failed.message
    assert set(files) <= set((job.folder.path / "checkpoints").iterdir())

    job.spec["checkpoint"] = {"claimName": "local", "resume": "Always"}
    finish_undisturbed(job.start(slow=False))
    assert job.notes("step")[3] == list(range(13, 25))
    exported = virtualflow("export", job.folder.path, "-o", job.path / "model.weights.h5")
    assert "at step 24" in exported.stdout, exported.stderr


@pytest.mark.slow
def test_a_loss_that_turns_nan_is_told_everywhere_and_costs_no_good_checkpoint(local_job):
    script = Path(__file__).with_name("diverging_script.py")
    job = local_job(script=script, virtual_nodes=1, checkpoint={"claimName": "local", "everySeconds": 1, "keep": 2})
    assert job.start(1).finish().step == 24
    assert sum("after-nan" in path.name for path in (job.folder.path / "checkpoints").iterdir()) == 2

    said = "not finite at step 8"
    assert said in job.events() and said in virtualflow("status", job.folder.path).stdout
    assert virtualflow("report", job.folder.path, "-o", job.path / "report.html").returncode == 0
    assert said in (job.path / "report.html").read_text()
    exported = virtualflow("export", job.folder.path, "-o", job.path / "model.weights.h5")
    assert said in exported.stderr and re.search("at step [1-6] ", exported.stdout)
    with h5py.File(job.path / "model.weights.h5") as file:
        assert np.isfinite(file["layers/dense/vars/0"]).all()


@pytest.mark.slow
def test_a_job_on_s3_survives_its_last_workers_preemption_and_uploads_its_output(
    local_job, s3_uri, s3_environment, tmp_path
):
    job = local_job(checkpoint={"uri": s3_uri}, env=s3_environment).start(1)
    job.wait_training(1)
    job.kill(0, number=15)
    job.wait_training(1, without=[0])
    status = finish_undisturbed(job)

    assert job.notes("step")[0] + job.notes("step")[1] == list(range(1, status.step + 1))
    assert (status.last_failure, status.resizes[-1].reason) == (None, "Preempted")
    [saved] = fsspec.open_files(f"{s3_uri}/default/job/*/output/digest.txt", "r")
    with saved as file:
        assert file.read() == status.digest
    exported = virtualflow("export", f"{s3_uri}/default/job", "-o", tmp_path / "model.weights.h5")
    assert f"at step {status.step}" in exported.stdout, exported.stderr


@pytest.mark.slow
def test_a_full_disk_costs_a_warning_and_not_the_run(local_job, small_disk):
    job = local_job(script=NUMPY_SCRIPT, checkpoint={"uri": str(small_disk), "everySeconds": 1}).start(1)

    assert "No space left" in job.wait_condition("CheckpointFailed").message
    assert list(small_disk.rglob("*.vfckpt"))
    job.wait_training(1)
    shutil.rmtree(next(small_disk.rglob("checkpoints")))
    job.wait(lambda status: status.condition("CheckpointFailed").status == "False", "a checkpoint to succeed")
    finish_undisturbed(job)
