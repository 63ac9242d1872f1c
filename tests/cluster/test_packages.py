"""Requirements, large code and the install's defaults, for a user who has only the `edit` role."""

import base64
import os
import shutil

import pytest

from testbed.cluster.jobs import Job, members
from testbed.cluster.kubectl import ROOT, TRAINER_IMAGE, Kubectl, eventually
from tests.cli.in_process import call
from tests.harness.wheels import make_wheel
from virtualflow_cli.remote.workspace import fetch_workspace
from virtualflow_client import Cluster

pytestmark = pytest.mark.cluster

SCRIPT = """
import time
import base, local
from testbed.numpy_training import backend
from testbed.numpy_training.tasks import Fit, LinearModel, sound
from virtualflow.core.worker.worker import ElasticWorker

backend.start(worker := ElasticWorker.from_environment())
print("versions", base.VERSION, local.VERSION)
worker.run(Fit(LinearModel(), 10_000, 0.01, 8, lambda: time.sleep(0.05), sound))
"""


@pytest.fixture
def publish(module_kubectl, tmp_path):
    """Starts an index, which the namespace's defaults name with a password. Returns what adds a version of `base`."""
    kubectl = module_kubectl
    serve = ["python", "-m", "http.server", "--directory=/tmp"]
    kubectl("run", "index", f"--image={TRAINER_IMAGE}", "--command", "--", *serve)
    kubectl("wait", "pod/index", "--for=condition=Ready", "--timeout=120s")
    url = f"http://user:hunter2@{(host := kubectl.get('pod', 'index')['status']['podIP'])}:8000"
    variables = [f"--from-literal=PIP_INDEX_URL={url}", f"--from-literal=PIP_TRUSTED_HOST={host}"]
    kubectl("create", "secret", "generic", "index", *variables)
    kubectl("create", "configmap", "virtualflow-defaults", "--from-literal=envFrom=index")

    def add(version):
        wheel = make_wheel(tmp_path / "built", "base", version)
        write = f"mkdir -p /tmp/base && base64 -d > /tmp/base/{wheel.name}"
        kubectl("exec", "-i", "index", "--", "sh", "-c", write, stdin=base64.b64encode(wheel.read_bytes()).decode())

    return add


@pytest.fixture
def editor(module_kubectl, tmp_path):
    """Returns the kubeconfig of a user with the `edit` role in the namespace, and no other right."""
    namespace = module_kubectl.namespace
    module_kubectl("create", "serviceaccount", "editor")
    module_kubectl("create", "rolebinding", "editor", "--clusterrole=edit", f"--serviceaccount={namespace}:editor")
    own = Kubectl(shutil.copy(module_kubectl.kubeconfig, tmp_path / "kubeconfig"), namespace)
    own("config", "set-credentials", "editor", f"--token={module_kubectl('create', 'token', 'editor').strip()}")
    own("config", "set-context", "--current", "--user=editor", f"--namespace={namespace}")
    return own.kubeconfig


def test_every_worker_gets_the_packages_of_the_first_day(module_kubectl, claim, publish, editor, tmp_path):
    kubectl, code = module_kubectl, tmp_path / "code"
    kubectl("label", "namespace", kubectl.namespace, "pod-security.kubernetes.io/enforce=restricted")
    shutil.copytree(ROOT / "testbed/numpy_training", code / "testbed/numpy_training")
    (code / "train.py").write_text(SCRIPT)
    (code / "table.bin").write_bytes(table := os.urandom(3_000_000))
    (code / "requirements.txt").write_text(f"./wheels/{make_wheel(code / 'wheels', 'local', '3').name}\nbase\n")
    (tmp_path / "wrong.txt").write_text("base>9")
    publish("1.0")

    def submit(*flags):
        words = ["submit", f"--kubeconfig={editor}", "--virtual-nodes=8", *flags, "--", "python", "train.py"]
        return call(*words, cwd=code)

    def versions(job, size, without=()):
        names = members(job.await_group(size, without))
        return {line for name in names for line in kubectl("logs", name).splitlines() if line.startswith("versions")}

    def holders():
        pods = kubectl.pods("virtualflow.dev/holds-workspace")
        return [pod["metadata"]["name"] for pod in pods if pod["status"].get("containerStatuses", [{}])[0].get("ready")]

    refused = submit("--requirements=../wrong.txt")
    assert refused.returncode == 2 and refused.stderr.count("No matching distribution found for base>9") == 1
    assert "hunter2" not in refused.stderr and not kubectl.items("vfj")
    done = submit()
    assert done.stdout.startswith("vfj/train created") and "Installed base==1.0 local==3" in done.stderr, done.stderr
    cluster = Cluster(kubeconfig=editor)
    stored = cluster.submit(command=["python", "train.py"], virtual_nodes=8, code=code, checkpoint=claim)
    assert (stored.name, stored.packages()) == ("train-2", ["base==1.0", "local==3"])
    bare, kept = Job(kubectl, "train"), Job(kubectl, "train-2")
    assert versions(bare, 1) == versions(kept, 1) == {"versions 1.0 3"}

    publish("2.0")
    kept.patch(suspend=True)
    for holder in eventually(lambda: len(ready := holders()) == 2 and ready, "two holders"):
        kubectl("delete", "pod", holder)
        eventually(lambda: len(holders()) == 2, "its replacement to copy the archive")
    kubectl("delete", "pod", "train-0", "--grace-period=0", "--force")
    bare.scale(2)
    kept.await_phase("Suspended")
    kept.patch(suspend=False)
    assert versions(bare, 2, without=["train-0"]) == versions(kept, 1, without=["train-2-0"]) == {"versions 1.0 3"}

    assert "packages: base==1.0 local==3" in call("status", "vfj/train", f"--kubeconfig={editor}").stdout
    assert "hunter2" not in kubectl("get", "vfj,pods,replicasets,configmaps,events", "-o", "yaml")
    assert sum(len(str(secret)) for secret in kubectl.items("secrets")) < 20_000
    reader = cluster.job("train")._reader
    assert fetch_workspace(reader.connection, reader.last, tmp_path / "fetched", print)
    assert (tmp_path / "fetched/table.bin").read_bytes() == table
    for name in ("train", "train-2"):
        cluster.job(name).delete()
    eventually(
        lambda: not kubectl.items("replicasets,services,secrets", "--field-selector=metadata.name!=index"), "all to go"
    )
