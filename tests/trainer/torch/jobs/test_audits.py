"""Audits, the record of steps and `virtualflow replay` for a PyTorch script, in real processes."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from testbed.local_job import virtualflow
from virtualflow_cli.stored_run import find_run

SCRIPT = Path(__file__).with_name("audited_script.py")
STEPS = 18


@pytest.mark.slow
def test_a_wrong_worker_is_caught_and_the_job_ends_as_one_that_a_replay_matches(local_job, tmp_path):
    job = local_job(script=SCRIPT, virtual_nodes=4, env={"WRONG": "1"}, audit={"everySteps": 4})
    status = job.start(2).finish()

    # The audits of steps 1 and 4 passed, and so did all of the new workers'.
    assert [(wrong.name, wrong.step) for wrong in status.wrong_workers] == [("job-1", 8)]
    assert status.step == STEPS and "Nobody checks" not in job.log(status.membership.chief)

    # One sound process, from the start, has every step in common with the job.
    run = find_run(str(job.folder.path))
    for checkpoint in run.folder.local.glob("checkpoints/*"):
        checkpoint.unlink()
    done = virtualflow("replay", job.folder.path, "--step", 13, "--json", "--save", tmp_path / "saved")
    assert done.returncode == 0 and "All 13 replayed step(s) match the job's record" in done.stderr, done.stderr
    found = json.loads(done.stdout)
    assert (found["epoch"], found["virtualNodes"][1]["examples"]) == (3, [4, 5, 6, 7])
    assert max(found["virtualNodes"], key=lambda node: node["loss"])["examples"] == [4, 5, 6, 7]
    assert np.mean([node["loss"] for node in found["virtualNodes"]]) == pytest.approx(found["loss"])

    # The replay and the record have what the script itself saw.
    (_, first_norm), (loss, norm) = (map(float, line.split()[1:]) for line in lines_of(done.stderr, "13 "))
    record = run.steps.read(0).records[13]
    expected = pytest.approx([loss, math.hypot(first_norm, norm)], 1e-5)
    assert [found["loss"], found["gradientNorm"]] == expected and [record.loss, record.gradient_norm] == expected
    batch, critic = np.load(tmp_path / "saved/batch.npz"), load_file(tmp_path / "saved/before.critic.safetensors")
    assert np.square(batch["batch/0"] @ critic["0.weight"].T + critic["0.bias"]).mean() == pytest.approx(loss, 1e-5)
    assert len({(each.data, each.result) for each in run.steps.read(0).records.values()}) == STEPS


def lines_of(text, start):
    return [line for line in text.splitlines() if line.startswith(start)]
