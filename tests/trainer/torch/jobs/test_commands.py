"""The commands that train, in an environment with PyTorch and no TensorFlow."""

import subprocess
import sys

import pytest

from testbed.local_job import virtualflow
from tests.cli.in_process import call

FORGETFUL = """
import torch
import virtualflow.torch as vf

vf.init()
model = torch.nn.Linear(2, 1)
loader = vf.DataLoader(torch.randn(64, 2), batch_size=4)
for epoch in vf.epochs(9, state=[model]):
    for batch in loader:
        model.zero_grad()
        vf.backward(lambda rows: model(rows).square().mean(), batch)
        # It keeps a number where nobody looks.
        torch.pi *= 0.9
        with torch.no_grad():
            model.weight -= torch.pi / 10 * model.weight.grad
"""


@pytest.mark.slow
def test_the_doctor_finds_all_well(tmp_path):
    done = virtualflow("doctor", cwd=tmp_path)

    assert done.returncode == 0, done.stdout + done.stderr
    assert "PyTorch: 2." in done.stdout and "[ok]      equal bits: the weights are the same" in done.stdout


@pytest.mark.slow
def test_the_demo_shows_equal_digests(tmp_path):
    done = virtualflow("demo", cwd=tmp_path)

    assert done.returncode == 0, done.stdout + done.stderr
    assert "with PyTorch" in done.stdout and "was killed by SIGKILL" in done.stderr
    assert done.stdout.endswith("The weights are the same, bit for bit.\n")


@pytest.mark.slow
def test_check_finds_state_that_reaches_no_newcomer(tmp_path):
    (tmp_path / "train.py").write_text(FORGETFUL)

    done = virtualflow("check", "--", "python", "train.py", cwd=tmp_path)

    assert done.returncode == 1, done.stdout + done.stderr
    assert "NOT SAFE to run elastic. The first state that differs is the weight" in done.stdout


@pytest.mark.parametrize("command", ["doctor", "demo"])
def test_a_command_says_how_to_install_a_missing_framework(command):
    done = call(command, "--framework", "tensorflow")

    assert done.returncode == 2 and "has no TensorFlow" in done.stderr and "`pip install .`" in done.stderr


def test_the_names_for_keras_point_to_those_for_pytorch():
    done = subprocess.run([sys.executable, "-c", "import virtualflow as vf; vf.init()"], capture_output=True, text=True)

    assert "import virtualflow.torch as vf" in done.stderr.splitlines()[-1]
