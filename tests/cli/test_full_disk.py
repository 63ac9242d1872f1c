"""A local job whose own folder is on a disk that fills up."""

import contextlib
import errno
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from testbed.local_job import is_running, virtualflow, wait_for
from tests.cli.in_process import call
from tests.cli.steps import DIGEST, finish, manifest_of, said, train

EVERY_SECOND = {"claimName": "local", "everySeconds": 1}


@contextlib.contextmanager
def mounted(disk):
    """Mounts a small disk at a short path, since that of `small_disk` is too long for a socket."""
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("mounting a small tmpfs needs root")
    try:
        yield disk
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def fill(disk):
    with pytest.raises(OSError) as error, (disk / "filler").open("ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))
    assert error.value.errno == errno.ENOSPC


def fill_while_idle(job, disk):
    """Fills the disk under the folder's lock, since a status that is being replaced would free its space afterwards."""
    with job.folder.locks.editing():
        fill(disk)


def wait_for_failed_checkpoint(job):
    def has_failed(status):
        job.tell("until", status.step + 1)
        time.sleep(0.3)
        return (condition := status.condition("CheckpointFailed")) and condition.status == "True"

    return job.wait(has_failed, "a checkpoint to fail")


def temporary_files(job):
    return [path for path in job.folder.path.rglob("*") if ".partial" in path.name or ".json." in path.name]


@pytest.mark.slow
def test_status_and_scale_go_on_and_all_recovers_when_there_is_room(numpy_job, small_disk):
    job = numpy_job(on=small_disk, checkpoint=EVERY_SECOND).start()
    train(job, 2)
    fill_while_idle(job, small_disk)
    frozen = job.folder.store.path.read_bytes()
    wait_for_failed_checkpoint(job)
    job.scale(2)
    job.wait_training(2, steps=0)
    step = train(job, job.status.step + 3).step

    shown = call("status", job.folder.path).stdout
    assert "Running, 2 of 2" in shown and f"step {step}" in shown
    assert "CheckpointFailed=True" in shown and "No space left" in shown
    assert job.folder.store.path.read_bytes() == frozen, "the disk had room"
    assert said(job).count("DiskFull") == 1 and "CheckpointFailed" in said(job) and "Traceback" not in said(job)

    (small_disk / "filler").unlink()
    wait_for(lambda: len(job.all_pids()) == 2, "the new worker's record")
    status = finish(job)
    assert (status.digest, status.last_failure) == (DIGEST, None)
    assert "bytes of output could not be written here" in job.log(0)
    assert b'"Succeeded"' in job.folder.store.path.read_bytes() and not temporary_files(job)


def test_a_stop_says_that_there_is_no_checkpoint(numpy_job, small_disk):
    job = numpy_job(on=small_disk).start()
    train(job, 2)
    [pid] = job.all_pids()
    fill_while_idle(job, small_disk)
    job.controller.send_signal(signal.SIGINT)
    job.wait_condition("CheckpointFailed")
    job.controller.send_signal(signal.SIGINT)

    assert job.controller.wait(60) == 130 and not is_running(pid) and not job.folder.has_checkpoint()
    *_, cause, last = said(job).splitlines()
    assert "No space left" in cause and last.endswith("with no checkpoint. The same command starts the job over.")
    assert "to resume" not in said(job) and "Traceback" not in said(job)
    shown = call("status", job.folder.path).stdout
    assert shown.startswith("job: Stopped, 0 of 1") and "CheckpointFailed=True" in shown


@pytest.mark.slow
def test_a_stop_names_the_older_checkpoint_that_is_left(numpy_job, small_disk):
    job = numpy_job(on=small_disk).start()
    train(job, 2)
    job.controller.send_signal(signal.SIGINT)
    assert job.controller.wait(60) == 130
    saved = job.status.checkpoint_step
    train(job.start(), saved + 3)
    fill_while_idle(job, small_disk)
    job.controller.send_signal(signal.SIGINT)
    job.wait_condition("CheckpointFailed")
    job.controller.send_signal(signal.SIGINT)

    assert job.controller.wait(60) == 130
    assert said(job).endswith(f"Run the same command to resume from that of step {saved}.\n")
    (small_disk / "filler").unlink()
    assert finish(job.start()).digest == DIGEST


@pytest.mark.slow
def test_a_script_that_ends_on_a_full_disk_fails_its_job_with_the_cause(numpy_job, small_disk):
    job = numpy_job(on=small_disk, backoffLimit=1).start()
    train(job, 2)
    fill_while_idle(job, small_disk)
    finish(job, code=1)

    shown = call("status", job.folder.path).stdout
    assert shown.startswith("job: Failed") and "No space left" in shown.partition("\nFailed=True")[2]
    assert "Traceback" not in said(job) and [path.name for path in temporary_files(job)] == ["job.json.reserve"]


@pytest.mark.parametrize("temporary_too", [False, True])
@pytest.mark.slow
def test_a_job_that_stores_elsewhere_replaces_a_worker_and_succeeds(numpy_job, tmp_path, temporary_too):
    with tempfile.TemporaryDirectory(dir="/tmp") as short, mounted(Path(short)) as disk:
        job = numpy_job(on=disk, checkpoint={"uri": str(tmp_path / "store")})
        job.launcher = ["env", f"TMPDIR={disk}"] * temporary_too
        status = train(job.start(), 2)
        assert status.membership.members[0].address.startswith(str(disk)) == temporary_too
        fill_while_idle(job, disk)
        frozen = job.folder.store.path.read_bytes()
        job.scale(2)
        job.wait_training(2, steps=0)
        job.kill(1)
        job.wait_training(2, without=[1], steps=0)

        assert finish(job).digest == DIGEST and "Traceback" not in said(job)
        assert temporary_too or job.folder.store.path.read_bytes() == frozen, "the disk had room"
        assert call("status", job.folder.path).stdout.startswith("job: Succeeded")


def test_a_crash_is_explained_though_its_log_did_not_fit(small_disk):
    script = f"cat /dev/zero > {small_disk}/filler; seq 10000; echo the cause; exit 3"
    manifest = manifest_of(["sh", "-c", script], backoffLimit=0)
    result = virtualflow("run", "--dir", small_disk / "run", "-f", "-", input=manifest)

    assert result.returncode == 1 and "| the cause" in result.stderr and "Traceback" not in result.stderr
    assert "the cause" not in (small_disk / "run/logs/worker-0.log").read_text(), "the disk had room"


def test_a_disk_that_is_full_from_the_start_is_refused(small_disk):
    fill(small_disk)
    result = call("run", "--dir", small_disk / "run", "--virtual-nodes", 2, "--", "true")

    assert result.returncode == 2 and "is full. Free some space, or use another --dir." in result.stderr
    assert [path.name for path in (small_disk / "run").rglob("*") if path.is_file() and path.suffix != ".lock"] == []


@pytest.mark.slow
def test_ctrl_c_checkpoints_even_if_no_status_can_be_stored(numpy_job, small_disk, tmp_path):
    job = numpy_job(on=small_disk, checkpoint={"uri": str(tmp_path / "store")}).start()
    train(job, 2)
    with job.folder.locks.editing():
        (job.folder.path / "job.json.reserve").unlink()  # As good as none where the file system copies on write.
        fill(small_disk)
    job.tell("until", 4)
    wait_for(lambda: "No space left" in said(job), "a write of the status to fail")
    job.controller.send_signal(signal.SIGINT)
    wait_for(lambda: "Stopping" in said(job), "the signal to arrive")
    time.sleep(6)  # The worker waits that long for a handover, and leaves between two steps.
    job.tell("until", 6)

    assert job.controller.wait(60) == 130
    assert list((tmp_path / "store").rglob("*.vfckpt"))
    assert said(job).count("reconcile failed") == 1 and not temporary_files(job)
