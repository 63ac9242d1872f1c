import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from testbed.local_job import is_running, wait_for
from tests.harness.manual import ROOT

SCRIPT = Path(__file__).with_name("two_releases_script.py")
STEPS_PER_EPOCH = 3
OLD_RELEASE, OLD_COMMIT = "0.2.0", "d17814e"


@pytest.fixture
def old_release(tmp_path):
    archive = subprocess.run(["git", "archive", OLD_COMMIT, "api", "trainer"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this clone lacks {OLD_COMMIT}, the commit of {OLD_RELEASE}. Run `git fetch --unshallow`.")
    folder = tmp_path / OLD_RELEASE
    # That release reads its version from the installed package's metadata.
    (metadata := folder / "trainer" / f"virtualflow-{OLD_RELEASE}.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text(f"Name: virtualflow\nVersion: {OLD_RELEASE}\n")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def undisturbed_digest(step, folder):
    command = [sys.executable, SCRIPT, str(step // STEPS_PER_EPOCH - 1)]
    run = subprocess.run(command, cwd=folder, env=os.environ | {"CONTROL": str(folder)}, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stdout.split()[-1]


@pytest.mark.slow
def test_a_worker_joins_a_group_of_the_last_release_and_takes_over(local_job, old_release, tmp_path):
    job = local_job(script=SCRIPT, virtual_nodes=4)
    job.tell("release", old_release)
    job.start(2).wait_training(2, steps=2 * STEPS_PER_EPOCH)
    old = job.pids

    (job.control / "release").unlink()
    job.scale(3)
    job.wait_training(3, steps=2 * STEPS_PER_EPOCH)
    [new] = job.pids.keys() - old.keys()
    job.kill(*old, number=signal.SIGTERM)
    job.scale(1)
    job.wait_training(1, without=old)
    wait_for(lambda: not any(map(is_running, old.values())), "the old workers to exit")
    assert job.chief == new
    status = job.finish()

    sources, steps = job.notes("source"), job.notes("step")
    assert {worker for worker, [path] in sources.items() if Path(path).is_relative_to(old_release)} == old.keys()
    together = set(steps[new]).intersection(*(steps[worker] for worker in old))
    assert len(together) >= 2 * STEPS_PER_EPOCH, "the releases did not train in one group"
    assert steps[new] == list(range(steps[new][0], status.step + 1))
    assert status.last_failure is None
    assert status.digest == undisturbed_digest(status.step, tmp_path)
