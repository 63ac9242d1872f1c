import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from testbed.cluster.jobs import Job
from testbed.cluster.kubectl import OPERATOR_IMAGE, ROOT, TRAINER_IMAGE, Kubectl
from testbed.local_job import virtualflow
from tests.harness.manual import block

pytestmark = pytest.mark.cluster


def test_the_readmes_commands_train_the_example(release, kubectl, tmp_path):
    """On the images that the tests were given, and shortened. The chart is already there, so it is upgraded."""
    commands = block("README.md", "helm install") + block("README.md", "virtualflow submit")
    repository, _, tag = OPERATOR_IMAGE.rpartition(":")
    for written, here in {
        "helm install": "helm upgrade --reuse-values",
        "virtualflow-system": release.kubectl.namespace,
        "REGISTRY/virtualflow-operator": repository,
        "tag=0.4.0": f"tag={tag}",
        "REGISTRY/virtualflow-trainer:0.4.0": TRAINER_IMAGE,
        "python train.py": "python train.py --epochs=4 --examples=2048",
    }.items():
        assert written in commands
        commands = commands.replace(written, here)
    for folder in ("charts", "examples/fashion-mnist"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    own = Kubectl(shutil.copy(kubectl.kubeconfig, tmp_path / "kubeconfig"), kubectl.namespace)
    own("config", "set-context", "--current", f"--namespace={kubectl.namespace}")

    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"KUBECONFIG": str(own.kubeconfig), "PATH": path}
    done = subprocess.run(["bash", "-ec", commands], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=400)

    assert done.returncode == 0 and "WARNING: the operator" not in done.stdout, done.stderr
    status = Job(kubectl, "train").status()
    assert done.stdout.endswith(f"digest: {status['digest']}\n") and status["step"] == 32
    assert float(re.search(r"test accuracy: (\S+)", done.stdout)[1]) > 0.6

    kubectl("delete", "pods", "-l", "virtualflow.dev/job=train")
    exported = virtualflow("export", "vfj/train", "-o", "model.weights.h5", cwd=tmp_path, env=env)
    assert exported.stdout == "Wrote the weights at step 32 to model.weights.h5\n", exported.stderr
