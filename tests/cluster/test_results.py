"""Getting at what a job has made, while it runs and afterwards. One with no storage keeps it in a small pod."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from testbed.cluster.jobs import LIGHT, Job, condition, manifest
from testbed.cluster.kubectl import eventually
from testbed.cluster.pools import advertised, gpus
from tests.cli.in_process import call
from virtualflow_client import Cluster, ClusterError

pytestmark = pytest.mark.cluster

NOTES = {"command": [*LIGHT, "--notes"]}


def test_a_small_pod_takes_the_results_when_there_is_room_and_keeps_them_until_the_job_goes(release, kubectl, tmp_path):
    kubectl("create", "quota", "full", "--hard=pods=1")
    kubectl("wait", "quota/full", "--for=jsonpath={.status.hard.pods}=1", "--timeout=120s")
    with advertised(release.kubectl, 1):
        job = Job.train(kubectl, "bare", light=True, container=gpus(1) | NOTES)
        job.await_group(1)
        job.await_progress()
        remote = Cluster(kubectl.namespace, kubeconfig=kubectl.kubeconfig).job("bare")
        assert remote.output(tmp_path) == f"Wrote 1 file(s) to {tmp_path}" and (tmp_path / "steps.txt").read_text()
        with pytest.raises(ClusterError, match="would lose its"):
            remote.suspend()
        job.signal("hurry=yes")
        status = job.await_status(lambda status: condition(status, "ResultsNotKept"), "the quota to be named")
        assert "exceeded quota" in condition(status, "ResultsNotKept")["message"]
        kubectl("delete", "quota", "full")
        digest = job.await_phase("Succeeded")["digest"]
    kubectl("delete", "pods", "-l", "virtualflow.dev/job=bare")

    [keeper] = kubectl.items("pods")
    assert "nvidia.com/gpu" not in str(keeper["spec"]["containers"][0]["resources"])
    delete = ("delete", "vfj/bare", "-n", kubectl.namespace, "--kubeconfig", kubectl.kubeconfig)
    assert "nobody has fetched its results" in call(*delete).stderr
    assert remote.output(tmp_path) == f"Wrote 2 file(s) to {tmp_path}"
    assert (tmp_path / "digest.txt").read_text() == digest
    assert "nothing of it stays" in call(*delete).stdout
    eventually(lambda: not kubectl.items("pods"), "the keeper to go with its job")


def test_a_job_that_wants_no_keeper_gets_none(kubectl, tmp_path):
    job = Job.train(kubectl, "bare", light=True, keepResults=False)
    job.await_group(1)
    job.finish()
    assert len(kubectl.items("pods")) == 1
    with pytest.raises(ClusterError, match="keepResults is false"):
        Cluster(kubectl.namespace, kubeconfig=kubectl.kubeconfig).job("bare").output(tmp_path)


def test_output_is_followed_through_a_suspension_and_a_killed_workers_whole_log_is_kept(
    module_kubectl, claim, light_digest, tmp_path
):
    kubectl, storage = module_kubectl, {"claimName": claim}
    greedy = {
        "command": ["python", "-c", "print(*range(3000), sep='\\n'); b'x' * 2**30"],
        "resources": {"limits": {"memory": "128Mi"}},
    }
    killed = Job.apply(kubectl, manifest("killed", greedy, checkpoint=storage, backoffLimit=1))
    job = Job.train(kubectl, "followed", light=True, container=NOTES, checkpoint=storage)
    remote, remote_killed = Cluster(kubectl.namespace, kubeconfig=kubectl.kubeconfig).list()
    following, steps = ThreadPoolExecutor().submit(remote.output, tmp_path, follow=True), tmp_path / "steps.txt"
    eventually(lambda: following.done() or steps.exists(), "the first copy")
    with steps.open() as watched:  # As TensorBoard does, this keeps the file open.
        watched.read()
        eventually(watched.read, "the file to grow")
        suspended = remote.suspend()
        assert not job.pods() and suspended.checkpoint_step == suspended.step > 0
        assert remote.resume().replicas == 1
        eventually(lambda: str(suspended.step + 2) in watched.read().split(), "the next chief's lines")
    assert job.finish()["digest"] == light_digest
    assert following.result(120) == f"Wrote 2 file(s) to {tmp_path}"
    assert (tmp_path / "digest.txt").read_text() == light_digest

    assert condition(killed.await_phase("Failed"), "Failed")["reason"] == "OOMKilled"
    eventually(lambda: len(kubectl.items("pods")) == 2, "all to go but the last worker of each job")
    assert list(remote_killed.logs()) == [f"[killed-0] {number}" for number in range(3000)]
