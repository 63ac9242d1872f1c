import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from testbed.local_job import virtualflow
from tests.harness.manual import ROOT


@pytest.mark.slow
def test_the_operator_and_the_commands_install_and_run_without_tensorflow(tmp_path):
    ignored = shutil.ignore_patterns(".*", "__pycache__", "build", "*.egg-info")
    clone = shutil.copytree(ROOT, tmp_path / "clone", symlinks=True, ignore=ignored)
    uv, bin = [sys.executable, "-m", "uv", "--quiet"], tmp_path / "env/bin"
    subprocess.run([*uv, "venv", "--python", sys.executable, bin.parent], check=True)
    subprocess.run([*uv, "pip", "install", "--python", bin.parent, clone / "core"], check=True, timeout=400)
    shutil.rmtree(clone)

    def run(program, *words):
        return subprocess.run([bin / program, *words], cwd=tmp_path, capture_output=True, text=True)

    assert not [path for name in ("tensor", "keras") for path in bin.parent.glob(f"lib/*/site-packages/{name}*")]
    assert run("python", "-m", "virtualflow_operator", "--help").returncode == 0
    assert "median JCT" in run("virtualflow", "simulate", ROOT / "examples/pools/trace.csv", "--gpus", "8").stdout
    assert "needs tensorflow" in run("virtualflow", "export", ".", "-o", "x.weights.h5").stderr


@pytest.mark.parametrize(
    ("name", "versions"), [("tensorflow", ["2.19.0", "2.20.0", "2.21.0", "2.22.1"]), ("keras", ["3.15.0", "3.16.0"])]
)
def test_an_install_accepts_the_frameworks_that_a_user_has(name, versions):
    requirements = [r for r in map(Requirement, metadata.requires("virtualflow")) if r.name == name]
    assert requirements and all(version in r.specifier for r in requirements for version in versions)


def test_every_package_of_the_images_is_pinned():
    pinned = set(re.findall(r"^([\w-]+)==", (ROOT / "requirements/pins.txt").read_text(), re.MULTILINE))
    waiting, needed = [("virtualflow", "storage"), ("tensorboard", "")], {"tensorboard"}
    for name, extra in waiting:
        for requirement in map(Requirement, metadata.requires(name) or ()):
            wanted = canonicalize_name(requirement.name)
            if wanted not in needed and (not requirement.marker or requirement.marker.evaluate({"extra": extra})):
                needed.add(wanted)
                waiting.append((wanted, ""))
    nvidia = {Requirement(line).name for line in metadata.requires("tensorflow") if line.startswith("nvidia")}
    assert nvidia and needed | nvidia <= pinned


@pytest.mark.slow
def test_the_doctor_finds_all_well_on_the_cpu(tmp_path):
    done = virtualflow("doctor", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "[ok]      equal bits: the weights are the same" in done.stdout and "[skipped] NCCL" in done.stdout
    assert not list(Path(tmp_path).iterdir())
