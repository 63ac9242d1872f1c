"""One job meets every kind of fault, and then the commands look at what it has left."""

import json
import os
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from testbed import processes
from testbed.local_job import is_running, wait_for
from tests.cli.in_process import call
from tests.harness.manual import ROOT

SCRIPT = Path(__file__).with_name("elastic_script.py")
ENVIRONMENT = {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}
STEPS_PER_EPOCH = 17

pytestmark = pytest.mark.slow


def test_a_job_keeps_its_bits_through_resizes_kills_a_freeze_and_a_suspension(local_job, tmp_path):
    job = local_job(script=SCRIPT, virtual_nodes=4, env=ENVIRONMENT, silenceSeconds=10).start(1)
    job.wait_training(1)
    job.arm("copy", 1, "hold")
    job.scale(3)
    wait_for((job.control / "fired.copy.1").exists, "the copy")
    copied = job.status.step
    trained = job.wait(lambda status: status.step > copied + 3, "steps while a newcomer is held with its copy").step
    job.wait_fired("copy")
    job.wait_training(3)
    [received] = job.notes("copy")[1]
    assert received > 36 << 20 and "caught up with the group" in job.log(1)
    assert job.notes("step")[1][0][0] < trained  # It has run the loop's body for the steps that it missed.
    started = job.pids
    assert "job: Running" in call("status", job.folder.path).stdout

    job.arm("exchange", job.chief)
    killed = job.wait_fired("exchange")
    job.wait_training(3, without=[killed])
    assert "was killed by SIGKILL" in job.status.last_failure

    frozen = job.chief
    job.kill(frozen, number=signal.SIGSTOP)
    job.scale(2)
    job.wait_training(2, without=[frozen])
    assert not is_running(started[frozen])
    [survivor] = started.keys() - {killed, frozen}
    assert job.pids[survivor] == started[survivor]

    job.scale(1)
    job.wait_training(1)
    job.wait(lambda status: 0 < status.step % STEPS_PER_EPOCH < 6, "the first third of an epoch")
    job.controller.send_signal(signal.SIGINT)
    assert job.controller.wait(60) == 130
    suspended, earlier = job.status.checkpoint_step, job.notes("step")
    assert suspended == max(steps[-1][0] for steps in earlier.values()) and suspended % STEPS_PER_EPOCH

    job.start(1, slow=False).finish()
    [resumed] = [steps for worker, steps in job.notes("step").items() if worker not in earlier]
    assert resumed[0][0] == suspended + 1
    assert_equals_plain_run(job, tmp_path / "plain")
    assert_the_commands_read(job.folder.path, job.status.step, tmp_path)


def assert_equals_plain_run(job, plain):
    """Compares the job with `python SCRIPT`: its digest, each loss of each worker, and its files."""
    plain.mkdir()
    done = processes.run(job.command, cwd=plain, env=os.environ | ENVIRONMENT)
    assert done.returncode == 0, done.stderr
    losses = dict(map(json.loads, (plain / "notes.step.0").read_text().splitlines()))
    for worker, steps in job.notes("step").items():
        assert steps == [[step, losses[step]] for step in range(steps[0][0], steps[-1][0] + 1)], worker
    ours, theirs = (
        {path.name: path.read_text() for path in (folder / "output").iterdir() if path.suffix != ".pt"}
        for folder in (job.folder.path, plain)
    )
    assert ours == theirs
    assert (job.status.step, job.status.digest) == (len(losses), json.loads(theirs["result.json"])["digest"])


def assert_the_commands_read(run, steps, folder):
    status = json.loads(call("status", run, "--json").stdout)["status"]
    assert status["totalSteps"] == steps and "loss" in status["metrics"]
    assert call("report", run, "-o", folder / "report.html").returncode == 0
    assert "gradient norm" in (folder / "report.html").read_text().lower()
    assert call("diff", run, run).stdout.startswith("The runs are the same, in ")

    exported = call("export", run, "-o", "model.safetensors", cwd=folder)
    assert exported.stdout == f"Wrote the weights at step {steps} to model.safetensors\n", exported.stderr
    layers = [nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Dropout(0.3)]
    model = nn.Sequential(*layers, nn.Linear(144, 128), nn.ReLU(), nn.Linear(128, 10))
    model.load_state_dict(load_file(folder / "model.safetensors"))
    torch.testing.assert_close(model.state_dict(), torch.load(run / "output/model.pt"), rtol=0, atol=0)
    refused = call("export", run, "-o", "model.weights.h5", cwd=folder)
    assert refused.returncode == 2 and ".safetensors" in refused.stderr
