"""A job with no storage keeps its results in a small pod."""

import pytest

from testbed.cluster.jobs import Job, condition
from testbed.cluster.kubectl import eventually
from testbed.cluster.pools import advertised, gpus
from virtualflow_client import Cluster, ClusterError

pytestmark = pytest.mark.cluster


def test_a_small_pod_takes_the_results_when_there_is_room_and_keeps_them_until_the_job_goes(release, kubectl, tmp_path):
    kubectl("create", "quota", "full", "--hard=pods=1")
    kubectl("wait", "quota/full", "--for=jsonpath={.status.hard.pods}=1", "--timeout=120s")
    with advertised(release.kubectl, 1):
        job = Job.train(kubectl, "bare", light=True, container=gpus(1))
        job.await_group(1)
        job.signal("hurry=yes")
        status = job.await_status(lambda status: condition(status, "ResultsNotKept"), "the quota to be named")
        assert "exceeded quota" in condition(status, "ResultsNotKept")["message"]
        kubectl("delete", "quota", "full")
        digest = job.await_phase("Succeeded")["digest"]
    kubectl("delete", "pods", "-l", "virtualflow.dev/job=bare")

    [keeper] = kubectl.items("pods")
    assert "nvidia.com/gpu" not in str(keeper["spec"]["containers"][0]["resources"])
    remote = Cluster(kubectl.namespace, kubeconfig=kubectl.kubeconfig).job("bare")
    assert remote.output(tmp_path) == f"Wrote 1 file(s) to {tmp_path}"
    assert (tmp_path / "digest.txt").read_text() == digest
    remote.delete()
    eventually(lambda: not kubectl.items("pods"), "the keeper to go with its job")


def test_a_job_that_wants_no_keeper_gets_none(kubectl, tmp_path):
    job = Job.train(kubectl, "bare", light=True, keepResults=False)
    job.await_group(1)
    job.finish()
    assert len(kubectl.items("pods")) == 1
    with pytest.raises(ClusterError, match="keepResults is false"):
        Cluster(kubectl.namespace, kubeconfig=kubectl.kubeconfig).job("bare").output(tmp_path)
