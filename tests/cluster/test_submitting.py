"""The commands and the Python client, as someone with a script and a kubeconfig uses them."""

import os
import re
import shutil
import sys

import h5py
import pytest

from testbed.cluster.jobs import Job, manifest
from testbed.cluster.kubectl import OPERATOR_IMAGE, TRAINER_IMAGE, Kubectl, eventually
from testbed.local_job import virtualflow
from tests.harness.manual import block
from tests.harness.wheels import make_wheel
from virtualflow_client import Cluster, ClusterError

pytestmark = pytest.mark.cluster

USES_TENSORBOARD = "import tensorflow as tf\ntf.summary.scalar('needs TensorBoard in the image', 1, step=0)\n"


@pytest.fixture
def strict(module_kubectl):
    """The namespace enforces the level `restricted`, and has a quota on requests and limits."""
    label = ("label", "namespace", module_kubectl.namespace)
    module_kubectl(*label, "pod-security.kubernetes.io/enforce=restricted")
    hard = "--hard=requests.cpu=8,limits.cpu=8,requests.memory=16Gi,limits.memory=16Gi"
    module_kubectl("create", "quota", "sized", hard)
    module_kubectl("wait", "quota/sized", r"--for=jsonpath={.status.used.limits\.cpu}=0", "--timeout=120s")
    yield
    module_kubectl("delete", "quota", "sized")
    module_kubectl(*label, "pod-security.kubernetes.io/enforce-")


@pytest.fixture
def run(module_kubectl, tmp_path):
    """Where TensorFlow cannot be imported, and only the context names the namespace."""
    kubeconfig = shutil.copy(module_kubectl.kubeconfig, tmp_path / "kubeconfig")
    Kubectl(kubeconfig, module_kubectl.namespace)(
        "config", "set-context", "--current", f"--namespace={module_kubectl.namespace}"
    )
    (tmp_path / "blocked").mkdir()
    for name in ("tensorflow", "keras"):
        (tmp_path / f"blocked/{name}.py").write_text("raise SystemExit('it needs no TensorFlow')")
    path = os.pathsep.join(filter(None, [str(tmp_path / "blocked"), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"KUBECONFIG": str(kubeconfig), "PYTHONPATH": path}
    return lambda *words: virtualflow(*words, cwd=tmp_path, env=env)


@pytest.mark.usefixtures("strict")
def test_a_folder_is_submitted_followed_read_and_exported_and_goes_with_its_job(run, module_kubectl, claim, tmp_path):
    (code := tmp_path / "my code/helpers").mkdir(parents=True)
    (code / "words.py").write_text("GREETING = 'grüß dich'")
    (code.parent / "requirements.txt").write_text(f"--no-index\n./{make_wheel(code.parent, 'local', '3').name}\n")
    script = "import local, os, sys\nassert os.environ['PASSWORD'][6:] == '2$(HOME)'\n"
    script += "from helpers.words import GREETING\nprint(GREETING, *sys.argv[1:])\n"
    (code.parent / "train.py").write_text(script + block("README.md", "import virtualflow as") + USES_TENSORBOARD)
    flags = ["--name=mine", f"--image={TRAINER_IMAGE}", "--virtual-nodes=8", "--code=my code", f"--checkpoint={claim}"]
    assert "Give --cpus and --memory." in run("submit", *flags, "--", "true").stderr
    flags += ["--cpus=1.5", "--memory=3Gi", "--env=PASSWORD=hunter2$(HOME)"]

    done = run("submit", *flags, "--follow", "--", "python", "train.py", "$(HOME) $$")
    assert done.returncode == 0, done.stderr
    status = Job(module_kubectl, "mine").status()
    assert done.stdout.count("[mine-0] grüß dich $(HOME) $$\n") == 1 and done.stdout.endswith(f"{status['digest']}\n")
    logs = run("logs", "vfj/mine").stdout
    assert "Epoch 3/3" in logs and logs in done.stdout
    assert "mine: Succeeded" in run("status", "vfj/mine").stdout
    assert "it is Succeeded" in run("scale", "vfj/mine", 2).stderr
    assert "virtualflow delete vfj/mine" in run("submit", *flags, "--", "true").stderr
    assert "no PersistentVolumeClaim typo" in run("submit", *flags, "--checkpoint=typo", "--", "true").stderr
    assert run("report", "vfj/mine", "-o", "r.html").returncode == 0 and "mine" in (tmp_path / "r.html").read_text()
    exported = run("export", "vfj/mine", "-o", "model.weights.h5")
    assert exported.stdout == "Wrote the weights at step 48 to model.weights.h5\n", exported.stderr
    with h5py.File(tmp_path / "model.weights.h5") as file:
        assert file["layers/dense/vars/0"].shape == (16, 64)

    assert run("output", "vfj/mine", "-o", "files").stdout == "Wrote 1 file(s) to files\n"
    assert not module_kubectl.items("configmaps", "-l", "virtualflow.dev/job=mine")
    assert "hunter2" not in module_kubectl("get", "vfj,pods", "-o", "yaml")

    job = Cluster(module_kubectl.namespace, kubeconfig=module_kubectl.kubeconfig).job("mine")
    found = job.replay(20)  # The script needs its variable, its folder and its package.
    assert (found["step"], found["matchesRecord"], len(found["virtualNodes"])) == (20, True, 8)
    assert run("diff", "vfj/mine", "vfj/mine").stdout == "The runs are the same, in all 48 step(s).\n"

    said = run("delete", "vfj/mine").stdout
    assert re.search(f"stay in the folder {module_kubectl.namespace}/mine/\\S+ of the claim {claim}", said)
    assert not module_kubectl.get("vfj", "mine")
    eventually(lambda: not module_kubectl.items("secrets", "-l", "virtualflow.dev/job=mine"), "its code to go")
    assert re.search("mine.* not found", run("logs", "vfj/mine").stderr)


def test_the_client_sees_a_job_fail_and_reads_what_its_crashed_workers_printed(run, module_kubectl):
    cluster = Cluster(module_kubectl.namespace, kubeconfig=module_kubectl.kubeconfig)
    job = cluster.submit("broken", TRAINER_IMAGE, ["sh", "-c", "seq 40; hostname; exit 3"], virtual_nodes=2)
    Job(module_kubectl, "broken").patch(backoffLimit=2)
    followed = list(job.logs(follow=True, all=True))
    with pytest.raises(ClusterError, match=r"(?s)BackoffLimitExceeded.*exited with code 3"):
        job.wait(timeout=60)

    assert not module_kubectl.get("pod", "broken-0")
    assert "securityContext" not in str(module_kubectl.get("vfj", "broken")["spec"])  # An image keeps its own user.
    for lines in (followed, list(cluster.job("broken").logs(all=True))):
        for name in ("broken-0", "broken-1", "broken-2"):
            assert [line.split()[1] for line in lines if line.startswith(f"[{name}]")] == [
                *map(str, range(1, 41)),
                name,
            ]
    assert run("logs", "vfj/broken").stdout.endswith(
        "] 40\n[broken-0] broken-0\n[broken-1] broken-1\n[broken-2] broken-2\n"
    )
    assert run("logs", "vfj/broken", "--worker=0").stdout.endswith("[broken-0] 40\n[broken-0] broken-0\n")
    assert "only once it has succeeded" in run("export", "vfj/broken", "-o", "x.weights.h5").stderr
    job.delete()


def test_a_job_is_scaled_and_a_wait_says_what_it_waits_for(run, module_kubectl, caplog):
    flags = ["--name=absent", "--image=localhost/nothing:1", "--virtual-nodes=2", "--gpus=99", "--dry-run"]
    module_kubectl("create", "-f", "-", stdin=run("submit", *flags, "--", sys.executable).stdout)
    assert "Scale to 2 or fewer" in run("scale", "vfj/absent", 3).stderr
    assert run("scale", "vfj/absent", 2).stdout == "absent scaled to 2\n"
    Job(module_kubectl, "absent").await_obstacle("Unschedulable")
    job = Cluster(module_kubectl.namespace, kubeconfig=module_kubectl.kubeconfig).job("absent")
    with pytest.raises(TimeoutError):
        job.wait(timeout=0)
    assert "Insufficient nvidia.com/gpu" in caplog.text and len(job.status().other_workers) == 2
    job.delete()


def test_in_a_pod_the_service_account_and_its_namespace_are_used(kubectl):
    Job.apply(kubectl, manifest("seen", suspend=True)).await_phase("Suspended")
    kubectl("create", "rolebinding", "viewer", "--clusterrole=view", f"--serviceaccount={kubectl.namespace}:default")
    command = ["python", "-m", "virtualflow_cli", "status", "vfj/seen"]
    kubectl("run", "notebook", f"--image={OPERATOR_IMAGE}", "--restart=Never", "--command", "--", *command)
    eventually(lambda: kubectl.get("pod", "notebook")["status"]["phase"] in ("Succeeded", "Failed"), "the command")
    assert kubectl("logs", "notebook").startswith("seen: Suspended")
