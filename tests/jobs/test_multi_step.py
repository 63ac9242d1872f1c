"""A job that runs many steps in one execution keeps the bits of single steps."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from testbed import processes
from testbed.local_job import wait_for

SCRIPT = Path(__file__).with_name("multi_step_script.py")
STEPS_PER_EPOCH = 500

pytestmark = pytest.mark.slow


def test_a_job_that_runs_many_steps_in_one_execution_can_be_stopped_and_grown(local_job, tmp_path):
    job = local_job(script=SCRIPT, virtual_nodes=2, checkpoint={"claimName": "local"}).start(1)
    wait_for(lambda: job.notes("execution"), "many steps in one execution")
    job.controller.send_signal(signal.SIGINT)
    job.controller.wait(60)

    job.start(1)
    wait_for(lambda: len(job.notes("execution")) == 2, "another such execution after the resume")
    assert "resuming from" in job.log(job.chief)
    job.folder.store.patch(replicas=2)
    job.wait_training(2)
    status = job.finish()

    (control := tmp_path / "plain").mkdir()
    command = [sys.executable, SCRIPT, str(status.step // STEPS_PER_EPOCH)]
    plain = processes.run(command, env=os.environ | {"CONTROL": str(control)})
    assert plain.returncode == 0, plain.stderr
    assert not list(control.glob("notes.execution.*"))
    assert list(job.notes("result").values()) == [[json.loads((control / "notes.result.0").read_text())]] * 2
