"""A job that has succeeded has the files of an undisturbed run."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from testbed import processes
from testbed.local_job import virtualflow
from tests.cli.test_full_disk import fill
from tests.jobs.output_files import contents
from virtualflow_cli.main import main

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).with_name("writing_script.py")


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    processes.run([sys.executable, SCRIPT], cwd=folder, env=os.environ | {"CONTROL": str(folder)}, check=True)
    files, points = contents(folder / "output")
    assert len(files) == 14 and {"epoch_loss", "batch_loss"} <= {tag for _, _, tag, _ in points}
    return files, points


def output_of(job):
    job.finish()
    copied = virtualflow("output", job.folder.path, "-o", job.path / "copied", env=os.environ | job.env)
    assert copied.returncode == 0, copied.stderr
    return contents(job.path / "copied")


@pytest.mark.parametrize("place", [pytest.param("volume", marks=pytest.mark.slow), "bucket"])
def test_no_file_is_lost_when_one_chief_dies_as_an_epoch_ends_and_the_next_leaves(
    local_job, undisturbed, place, request
):
    job = local_job(script=SCRIPT, virtual_nodes=4)
    if place == "bucket":
        job.spec["checkpoint"] = {"uri": request.getfixturevalue("s3_uri")}
        job.env |= request.getfixturevalue("s3_environment")
    job.tell("faults", json.dumps({2: [0, signal.SIGKILL], 4: [1, signal.SIGTERM]}))
    job.start(2).wait_training(2, steps=0)

    files, points = output_of(job)
    assert (files, sorted(set(points))) == undisturbed  # What the first chief wrote just before it died may come twice.
    assert (job.control / "fired.2").exists() and (job.control / "fired.4").exists()
    assert "in place of the chief" in job.log(1)


def test_training_goes_on_while_the_disk_is_full_and_no_models_file_is_left_out(local_job, undisturbed, tmp_path):
    """The callbacks' files are on a disk of their own, with nothing else of the job's."""
    script = tmp_path / "script.py"
    script.write_text(SCRIPT.read_text().replace('str(out / "{epoch}', 'str(Path(os.environ["DISK"]) / "{epoch}'))
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("mounting a small tmpfs needs root")
    try:
        fill(disk)
        job = local_job(script=script, virtual_nodes=4, env={"DISK": str(disk)}, backoffLimit=0).start(1, slow=False)
        job.wait(lambda status: status.step == 24, "the last step")
        assert "no room" in job.wait_condition("OutputNotStored").message
        (disk / "filler").unlink()
        job.finish()
        assert set(contents(disk)[0]) == {name for name in undisturbed[0] if name.endswith(".h5")}
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_job_whose_frozen_weights_are_damaged_resumes_with_the_scripts_own_and_can_be_exported(local_job):
    job = local_job(script=SCRIPT, virtual_nodes=4, checkpoint={"claimName": "local", "everySeconds": 1})
    job.start(1, slow=False).finish()
    digest = job.status.digest
    [frozen] = job.folder.checkpoints.glob("frozen/*")
    frozen.write_bytes(frozen.read_bytes()[:-500] + bytes(500))

    status = job.start(1, slow=False).finish()
    assert status.digest == digest and "The script has made the same weights" in job.events()
    assert main(["export", str(job.folder.path), "-o", str(job.path / "model.weights.h5")]) == 0
