"""The GPU image, with tools/gpu-stand-in mounted where GKE mounts the driver."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from benchmarks.gpu_counts import read_counts
from testbed.cluster.jobs import Job, condition, manifest
from testbed.cluster.kubectl import ROOT, TRAINER_IMAGE, setting
from testbed.cluster.pools import advertised, gpus
from testbed.local_job import STARTUP
from tests.harness.manual import block

pytestmark = pytest.mark.cluster


@pytest.fixture
def nodes(release):
    with advertised(release.kubectl, 4) as names:
        yield names


@pytest.fixture
def firewall(release):
    """Does to the operator's packets what a network plugin would make of a job's NetworkPolicy."""
    iptables = shlex.split(setting("FILTER_COMMAND", "what runs iptables on a node, before the node's name"))
    ports = ["-p", "tcp", "-m", "multiport", "!", "--dports", "7470,7471", "-d", "10.244.0.0/16", "--syn", "-j", "DROP"]
    rules = [(pod["spec"]["nodeName"], ["FORWARD", "-s", pod["status"]["podIP"], *ports]) for pod in release.pods()]
    yield lambda: [subprocess.run([*iptables, node, "-I", *rule], check=True) for node, rule in rules]
    for node, rule in rules:
        subprocess.run([*iptables, node, "-D", *rule], capture_output=True)


@pytest.mark.gpu
def test_the_example_starts_on_gpus_is_resized_loses_a_pod_and_completes(kubectl, nodes, firewall):
    image = setting("GPU_IMAGE", "the trainer image that was built for GPUs")
    on_nodes = setting("SHARED_PATH", "a folder that is the same on all nodes")
    here = Path(setting("SHARED_PATH_HERE", "that folder's path on this machine"), kubectl.namespace)
    shutil.copytree(setting("STAND_IN", "what `gpu-stand-in build` prints"), here / "driver", symlinks=True)
    shutil.copy(STARTUP, here)
    for folder in (here / "driver", here):
        folder.chmod(0o777)

    resource = yaml.safe_load((ROOT / "examples/fashion-mnist/job.yaml").read_text())
    resource["spec"] |= {"replicas": 2, "silenceSeconds": 120}
    pod = resource["spec"]["template"]["spec"]
    pod["volumes"] = [{"name": "shared", "hostPath": {"path": on_nodes}}]
    env = {
        "GPU_STAND_IN_COUNTS": "/tmp",
        "GPU_STAND_IN_NCCL_FOLDER": "/meeting",
        "GPU_STAND_IN_NCCL_START_SECONDS": "3",
        "GPU_STAND_IN_SLOW_WHILE": "/meeting/slow",
        "XLA_FLAGS": (ROOT / "tools/gpu-stand-in/xla-flags").read_text().strip(),
        "PYTHONPATH": "/meeting",
    }
    pod["containers"][0] |= gpus(1) | {
        "image": image,
        "args": ["--epochs=14", "--examples=8192"],
        "env": [{"name": name, "value": value} for name, value in env.items()],
        "volumeMounts": [
            {"name": "shared", "subPath": f"{kubectl.namespace}/driver", "mountPath": "/usr/local/nvidia/lib64"},
            {"name": "shared", "subPath": kubectl.namespace, "mountPath": "/meeting"},
        ],
    }
    (here / "slow").touch()
    job = Job.apply(kubectl, resource)
    status = job.await_group(2)
    assert status["engine"] == "tcp" and "is not seen to be enforced" in condition(status, "NcclUnused")["message"]
    firewall()
    status = job.await_status(lambda status: status.get("engine") == "nccl", "NCCL behind the packet filter")
    assert status["resizes"][-1]["reason"] == "Regrouped"

    def trains_on_gpus(size, without=()):
        status = job.await_group(size, without)
        assert [(w["devices"], w["engine"]) for w in status["workers"]] == [("1 x GPU stand-in", "nccl")] * size
        return status

    trains_on_gpus(2)
    job.scale(3)
    status = trains_on_gpus(3)
    assert "compiled program(s) from worker" in kubectl("logs", max(worker["name"] for worker in status["workers"]))
    assert re.search(r"ENGINE +DEVICES\n.* nccl +1 x GPU stand-in each", kubectl("get", "vfj"))
    chief = next(worker["name"] for worker in status["workers"] if worker.get("chief"))
    kubectl("delete", "pod", chief, "--force", "--grace-period=0")
    trains_on_gpus(3, without=[chief])
    job.scale(2)
    survivor = trains_on_gpus(2)["workers"][0]["name"]

    (here / "counts").write_text(kubectl("exec", survivor, "--", "cat", "/tmp/1.txt"))
    counts = read_counts(here / "counts")
    assert counts["starts_beyond_loopback"]
    assert counts["cudnnBackendExecute"] and counts["ncclSend"] and counts["bytes_into_nccl"] > 10**7
    (here / "slow").unlink()
    status = job.await_phase("Succeeded")
    assert status["step"] == 14 * 32
    assert [resize["to"] for resize in status["resizes"]][-4:] == [3, 2, 3, 2]
    logs = kubectl("logs", "-l", "virtualflow.dev/job=fashion", "--tail=-1", "--ignore-errors")
    assert "test accuracy" in logs and "without XLA" not in logs


@pytest.mark.gpu
def test_the_manuals_doctor_pod_names_a_missing_driver(kubectl, nodes):
    image = setting("GPU_IMAGE", "the trainer image that was built for GPUs")
    command = re.sub(r"REGISTRY/\S+", image, block("docs/getting-started/installing.md", "kubectl run doctor"))
    _, *words = shlex.split(command.replace("\\\n", ""))
    words.insert(2, "--env=NVIDIA_VISIBLE_DEVICES=GPU-1")  # As the device plugin would.
    done = subprocess.run(
        ["kubectl", "--kubeconfig", kubectl.kubeconfig, "--namespace", kubectl.namespace, *words],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 1, done.stderr
    assert re.search(r"\[FAILED\] +devices: .*libcuda.so.1: cannot open", done.stdout), done.stdout


def test_a_job_that_asks_for_a_gpu_with_the_cpu_image_fails_and_says_what_to_build(kubectl, nodes):
    container = gpus(1) | {"image": TRAINER_IMAGE, "command": ["python", "/app/train.py"]}
    failed = condition(Job.apply(kubectl, manifest("cpu-image", container)).await_phase("Failed"), "Failed")
    assert failed["reason"] == "GpuUnusable" and "built without CUDA" in failed["message"]
