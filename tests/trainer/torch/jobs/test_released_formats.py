"""A PyTorch checkpoint that release 0.4.0 wrote, in the middle of an epoch, still resumes and exports."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.cli.in_process import call

STORED = Path(__file__).with_name("format-5")
[CHECKPOINT] = STORED.glob("*.vfckpt")


@pytest.mark.slow
def test_it_resumes_with_the_losses_that_its_job_had(local_job):
    job = local_job(script=STORED / "train.py", virtual_nodes=2)
    job.folder.checkpoints.mkdir(parents=True)
    shutil.copy(CHECKPOINT, job.folder.checkpoints)

    assert job.start(1).finish().step == 12
    steps = [line for line in job.log(0).splitlines() if line.startswith("step ")]
    assert steps == [f"step {step}" for step in range(6, 13)]
    losses, expected = (json.loads((folder / "losses.json").read_text()) for folder in (job.path, STORED))
    assert losses == pytest.approx(expected, rel=1e-4)


def test_it_exports_the_weights_that_its_script_had(tmp_path):
    exported = call("export", CHECKPOINT, "-o", "model.safetensors", cwd=tmp_path)

    assert exported.stdout == "Wrote the weights at step 5 to model.safetensors\n", exported.stderr
    weights = {name: value.tolist() for name, value in load_file(tmp_path / "model.safetensors").items()}
    assert weights == json.loads((STORED / "weights.json").read_text())


def test_a_checkpoint_of_keras_is_not_taken_for_one(tmp_path):
    [keras] = (STORED.parents[3] / "jobs/format-5").glob("*.vfckpt")

    refused = call("export", keras, "-o", "model.safetensors", cwd=tmp_path)

    assert refused.returncode == 2 and "export a Keras job to a .weights.h5 file" in refused.stderr
    assert not list(tmp_path.iterdir())
