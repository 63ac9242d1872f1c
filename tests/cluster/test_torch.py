"""The PyTorch example on a cluster, in an image with no TensorFlow."""

import os
import re

import pytest
from safetensors.numpy import load_file

from testbed.cluster.jobs import Job, members
from testbed.cluster.kubectl import ROOT, TORCH_IMAGE, eventually
from testbed.local_job import virtualflow

pytestmark = pytest.mark.cluster

FLAGS = ["--epochs=12", "--examples=2048"]
# The example would end before a second pod has started, so its steps are slowed down until the file exists.
PACE = """
import os, time
from torch.optim.optimizer import register_optimizer_step_post_hook

register_optimizer_step_post_hook(lambda *_: time.sleep(0 if os.path.exists({hurry!r}) else 4))
"""


def digest_of_the_plain_script(kubectl):
    script = f"! pip show tensorflow tensorflow-cpu keras && cd /tmp && python /app/train.py {' '.join(FLAGS)}"
    kubectl("run", "plain", f"--image={TORCH_IMAGE}", "--restart=Never", "--command", "--", "sh", "-c", script)
    eventually(lambda: kubectl.get("pod", "plain")["status"]["phase"] in ("Succeeded", "Failed"), "the plain script")
    logs = kubectl("logs", "plain")
    digest = re.search(r"^digest: (\w{64})$", logs, re.MULTILINE)
    assert digest, logs
    return digest[1]


def test_the_example_ends_with_its_own_digest_after_two_resizes_and_a_deleted_pod(module_kubectl, claim, tmp_path):
    kubectl, hurry = module_kubectl, f"/virtualflow/hurry-{module_kubectl.namespace}"

    def run(command, *words):
        env = os.environ | {"KUBECONFIG": str(kubectl.kubeconfig)}
        done = virtualflow(command, "-n", kubectl.namespace, *words, cwd=tmp_path, env=env)
        assert done.returncode == 0, done.stderr
        return done.stdout

    (tmp_path / "train.py").write_text(PACE.format(hurry=hurry) + (ROOT / "examples/torch-cnn/train.py").read_text())
    flags = ["--name=cnn", f"--image={TORCH_IMAGE}", "--virtual-nodes=8", "--code=.", f"--checkpoint={claim}"]
    expected = digest_of_the_plain_script(kubectl)  # First, so that the job's slow steps are all left for the resizes.
    run("submit", *flags, "--", "python", "train.py", *FLAGS)
    job = Job(kubectl, "cnn")
    job.await_group(1)
    job.await_progress()

    run("scale", "vfj/cnn", 3)
    [chief] = [worker["name"] for worker in job.await_group(3)["workers"] if worker.get("chief")]
    job.await_progress()
    run("scale", "vfj/cnn", 2)
    before = members(job.await_group(2))
    deleted = chief if chief in before else min(before)
    [survivor] = before - {deleted}
    kubectl("delete", "pod", deleted, "--wait=false")
    assert survivor in members(job.await_group(2, without=[deleted]))
    job.await_progress()
    kubectl("exec", survivor, "--", "touch", hurry)

    status = job.await_phase("Succeeded")
    assert (status["step"], status["digest"]) == (96, expected)
    assert run("export", "vfj/cnn", "-o", "cnn.safetensors") == "Wrote the weights at step 96 to cnn.safetensors\n"
    weights = load_file(tmp_path / "cnn.safetensors")
    assert weights["0.weight"].shape == (16, 1, 3, 3) and weights["2.num_batches_tracked"] == 96
