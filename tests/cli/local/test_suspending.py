import contextlib
import re
import signal
import subprocess

import psutil

from testbed.local_job import CLI, wait_for
from testbed.numpy_training import script
from tests.cli.in_process import call
from tests.cli.steps import DIGEST, train


def test_a_job_is_suspended_and_resumed_with_and_without_its_run_while_its_output_is_followed(numpy_job, tmp_path):
    job, copy = numpy_job(), tmp_path / "copy"
    job.tell("writes", "")
    folder = job.start().folder.path
    train(job, script.STEPS_PER_EPOCH + 1)
    follower = subprocess.Popen([*CLI, "output", folder, "-o", copy, "--follow"], stdout=subprocess.DEVNULL)
    wait_for((copy / "recent-1").exists, "the first epoch's files")
    done = call("suspend", folder)
    assert re.fullmatch(r"job suspended at step \d+\n", done.stdout) and not done.stderr
    assert not job.all_pids() and job.controller.poll() is None and follower.poll() is None
    assert call("resume", folder).stdout == "job resumed, with 1 of 1 worker(s) so far\n"
    train(job, 3 * script.STEPS_PER_EPOCH + 1)
    job.controller.send_signal(signal.SIGINT)
    assert (follower.wait(60), job.controller.wait(60)) == (0, 130)
    assert script.files_in(copy) == script.files_in(job.folder.output) and not (copy / "recent-1").exists()

    resumed = call("resume", folder)
    runner = psutil.Process(int(re.search(r"in the background, under process (\d+)", resumed.stderr)[1]))
    try:
        assert resumed.returncode == 0 and job.status.replicas == 1
        job.tell("until", script.STEPS + 1)
        assert call("logs", folder, "--follow").returncode == 0 and job.status.digest == DIGEST
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            runner.kill()
    assert "it is Succeeded" in call("suspend", folder).stderr
    assert "own output" in call("output", folder, "-o", job.folder.output / "copy").stderr
