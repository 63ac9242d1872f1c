import os
import re
import shutil
import subprocess

import pytest
import yaml

from testbed.cluster.jobs import Job
from testbed.cluster.kubectl import OPERATOR_IMAGE, ROOT, TRAINER_IMAGE, Kubectl, eventually
from tests.harness.manual import block

pytestmark = pytest.mark.cluster


def test_the_readmes_commands_train_the_example(release, tmp_path):
    """On the images that the tests were given, shortened, and on the encrypted engine."""
    commands = block("README.md", "helm install")
    assert commands.rstrip().endswith(".status.digest}'") and block("docs/cluster.md", "helm install") == commands
    repository, _, tag = OPERATOR_IMAGE.rpartition(":")
    commands = commands.replace("REGISTRY/virtualflow-operator", repository).replace("tag=0.3.0", f"tag={tag}")

    shutil.copytree(ROOT / "charts", tmp_path / "charts")
    path = shutil.copytree(ROOT / "examples/fashion-mnist", tmp_path / "examples/fashion-mnist") / "job.yaml"
    resource = yaml.safe_load(path.read_text())
    resource["spec"] |= {"encrypted": True, "silenceSeconds": 120}
    trainer = resource["spec"]["template"]["spec"]["containers"][0]
    trainer |= {"image": TRAINER_IMAGE, "args": ["--epochs=4", "--examples=2048"]}
    path.write_text(yaml.safe_dump(resource))
    kubectl = Kubectl(shutil.copy(release.kubectl.kubeconfig, tmp_path / "kubeconfig"), release.kubectl.namespace)
    kubectl("config", "set-context", "--current", f"--namespace={kubectl.namespace}")

    kubectl.helm("uninstall", "virtualflow")
    eventually(lambda: not release.pods(), "the operator to stop")
    try:
        env = os.environ | {"KUBECONFIG": str(kubectl.kubeconfig)}
        done = subprocess.run(["bash", "-ec", commands], cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        status = Job(kubectl, "fashion").status()
        assert done.stdout.endswith(status["digest"]) and status["step"] == 32
        assert float(re.search(r"test accuracy: (\S+)", done.stdout)[1]) > 0.6
    finally:
        kubectl("delete", "vfj", "fashion", "--ignore-not-found")
        release.install()
