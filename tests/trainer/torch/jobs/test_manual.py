"""Runs what the PyTorch guide and the example tell users to run."""

import gzip
import os
import re
import runpy
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import virtualflow.torch as vf
from tests.harness.manual import ROOT, block, patched
from virtualflow.core import runtime
from virtualflow_api.job import Job

GUIDE = "docs/guides/pytorch.md"
EXAMPLE = ROOT / "examples/torch-cnn"


def ported_script():
    """Returns the guide's plain script with the changes that the guide shows."""
    return patched(block(GUIDE, "# train.py, in plain PyTorch"), block(GUIDE, "+import virtualflow.torch"))


def test_the_guides_script_trains_as_it_did_before_it_was_ported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plain, ported = {}, {}
    # The two loaders shuffle in different orders.
    exec(block(GUIDE, "# train.py, in plain PyTorch").replace("shuffle=True", "shuffle=False"), plain)
    exec(ported_script().replace("shuffle=True", "shuffle=False"), ported)

    torch.testing.assert_close(ported["model"].state_dict(), plain["model"].state_dict())
    exec(block(GUIDE, "vf.evaluate("), ported)
    expected = torch.nn.functional.l1_loss(plain["model"](plain["x"]), plain["y"])
    assert ported["logs"]["error"] == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.slow
def test_the_guides_commands_check_run_and_export_its_script(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(ported_script())
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    commands = block(GUIDE, "virtualflow run")
    done = subprocess.run(["bash", "-ec", commands], cwd=tmp_path, env=env, capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr
    assert "Safe to run elastic" in done.stdout and "Succeeded" in done.stdout
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path("train.py", run_name="__main__")
    assert f"digest: {vf.digest(names['model'])}\n" in done.stdout
    trained = {name: value.clone() for name, value in names["model"].state_dict().items()}
    torch.nn.init.zeros_(names["model"][0].weight)
    exec(block(GUIDE, "load_file"), names)
    torch.testing.assert_close(names["model"].state_dict(), trained, rtol=0, atol=0)


def test_the_cnn_learns_with_the_virtual_nodes_and_the_batch_of_its_manifest(tmp_path, monkeypatch, capsys):
    labels = np.arange(260, dtype="uint8") % 2
    stripes = np.broadcast_to(255 * (np.arange(28)[:, None] // 14 == labels[:, None, None]), (260, 28, 28))
    for part in ("train", "t10k"):
        for name, header, array in (("images-idx3", 16, stripes.astype("uint8")), ("labels-idx1", 8, labels)):
            (tmp_path / f"{part}-{name}-ubyte.gz").write_bytes(gzip.compress(bytes(header) + array.tobytes()))
    spec, init = Job.model_validate(yaml.safe_load((EXAMPLE / "job.yaml").read_text())).spec, vf.init

    def init_as_a_job(seed):
        init(seed)
        runtime.current().virtual_nodes = spec.virtual_nodes
        runtime.current().global_batch_size = spec.global_batch_size

    monkeypatch.setattr(vf, "init", init_as_a_job)
    monkeypatch.setattr(sys, "argv", ["train.py", "--epochs=4", f"--data={tmp_path}"])
    monkeypatch.chdir(tmp_path)

    runpy.run_path(str(EXAMPLE / "train.py"), run_name="__main__")

    assert float(re.findall(r"test accuracy (\S+)", capsys.readouterr().out)[-1]) > 0.9
    assert "0.weight" in torch.load(tmp_path / "output/model.pt")


def test_every_package_of_the_pytorch_image_is_pinned():
    pinned = set(re.findall(r"^([\w-]+)==", (ROOT / "requirements/pins.txt").read_text(), re.MULTILINE))
    lines = [(ROOT / f"requirements/{name}.txt").read_text() for name in ("torch", "torch-examples")]
    needed = re.findall(r"^[\w-]+", "".join(lines), re.MULTILINE)
    for name in needed:
        for requirement in map(Requirement, metadata.requires(name) or ()):
            wanted = canonicalize_name(requirement.name)
            # The CUDA build names the exact versions of its own libraries.
            is_free = not wanted.startswith(("nvidia-", "cuda-", "triton"))
            if is_free and wanted not in needed and (not requirement.marker or requirement.marker.evaluate()):
                needed.append(wanted)
    assert set(needed) - pinned == set()
