"""This release beside the last one, whose source is taken from the repository's history."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness.manual import ROOT
from tests.jobs import test_numpy_job as numpy_job
from virtualflow_api import __version__

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).with_name("two_releases_script.py")
STEPS_PER_EPOCH = 3
OLD_RELEASE, OLD_COMMIT = "0.3.0", "9962248"


@pytest.fixture(scope="module")
def old_source(tmp_path_factory):
    command = ["git", "archive", OLD_COMMIT, "api", "trainer", "testbed"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this clone lacks {OLD_COMMIT}, the commit of {OLD_RELEASE}. Run `git fetch --unshallow`.")
    folder = tmp_path_factory.mktemp("old-release")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def undisturbed_digest(step, folder):
    command = [sys.executable, SCRIPT, str(step // STEPS_PER_EPOCH - 1)]
    run = subprocess.run(command, cwd=folder, env=os.environ | {"CONTROL": str(folder)}, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stdout.split()[-1]


@pytest.mark.parametrize(("group", "newcomer"), [(OLD_RELEASE, __version__), (__version__, OLD_RELEASE)])
def test_a_newcomer_of_the_other_release_stops_and_the_group_trains_on(local_job, old_source, group, newcomer):
    job = local_job(script=numpy_job.SCRIPT, virtual_nodes=numpy_job.VIRTUAL_NODES, env=numpy_job.ENVIRONMENT)

    def start_workers_of(release):
        job.tell("source", old_source if release == OLD_RELEASE else ROOT)

    job.tell("until", 0)
    start_workers_of(group)
    before = numpy_job.train(job.start(2), until=3, workers=2)
    pids = job.pids
    start_workers_of(newcomer)
    job.scale(3)

    refused = job.wait_condition("WorkerRefused")
    assert refused.reason == "ReleaseMismatch"
    phrases = "job-2", f"runs VirtualFlow {group}", f"runs {newcomer}", "suspend the job", "resume it"
    assert all(phrase in refused.message for phrase in phrases), refused.message

    after = numpy_job.train(job, until=10, workers=2)
    assert (job.pids, after.membership.number) == (pids, before.membership.number)
    assert numpy_job.finish_undisturbed(job).failures == 0


def test_a_job_that_the_last_release_stopped_resumes_with_the_same_bits(local_job, old_source, tmp_path):
    job = local_job(script=SCRIPT, virtual_nodes=4)
    job.tell("source", old_source)
    job.start(1).wait_training(1, steps=2 * STEPS_PER_EPOCH)
    job.controller.send_signal(signal.SIGINT)
    job.controller.wait(60)
    stopped = job.status
    assert stopped.phase == "Suspended"

    job.tell("source", ROOT)
    job.start(2).wait_training(2)
    status = job.finish()

    assert job.notes("release") == {0: [OLD_RELEASE], 1: [__version__], 2: [__version__]}
    steps = job.notes("step")
    assert steps[0][-1] == stopped.step
    assert steps[1] == steps[2] == list(range(stopped.step + 1, status.step + 1))
    assert status.last_failure is None
    assert status.digest == undisturbed_digest(status.step, tmp_path)
