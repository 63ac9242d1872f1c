"""The test plays Kueue as its manual describes it. The template carries the gate that Kueue's webhook would add."""

import json

import pytest

from testbed.cluster.jobs import Job, condition

pytestmark = pytest.mark.cluster

KUEUE = "kueue.x-k8s.io"


def gated(job, count):
    def look():
        pods = {name: pod for name, pod in job.pods().items() if pod["spec"].get("schedulingGates")}
        return pods if len(pods) == count else None

    return job.eventually(look, f"{count} gated pods")


def admit(job, names):
    for name in names:
        job.kubectl("patch", "pod", name, "--type=merge", "-p", json.dumps({"spec": {"schedulingGates": None}}))


def test_a_job_is_admitted_as_a_gang_grows_by_single_pods_and_shrinks_when_one_is_preempted(kubectl, light_digest):
    labels = {f"{KUEUE}/queue-name": "research", f"{KUEUE}/priority-class": "low"}
    pod = {"schedulingGates": [{"name": f"{KUEUE}/admission"}]}
    job = Job.train(kubectl, "queued", light=True, labels=labels, pod=pod, replicas=3, minReplicas=2)
    assert "Kueue has yet to admit it, in the queue research" in job.await_obstacle("SchedulingGated")
    gang = gated(job, 2)
    assert len({pod["metadata"]["labels"][f"{KUEUE}/pod-group-name"] for pod in gang.values()}) == 1
    assert {pod["metadata"]["annotations"][f"{KUEUE}/pod-group-total-count"] for pod in gang.values()} == {"2"}

    admit(job, gang)
    job.await_group(2)
    ((single, pod),) = gated(job, 1).items()
    assert {key: value for key, value in pod["metadata"]["labels"].items() if key.startswith(KUEUE)} == labels
    admit(job, [single])
    job.await_group(3)

    kubectl("delete", "pod", single, "--wait=false")
    last = job.await_group(2)["resizes"][-1]
    assert (last["from"], last["to"], last["reason"]) == (3, 2, "Preempted") and single not in gated(job, 1)
    status = job.finish()
    assert status["digest"] == light_digest and "lastFailure" not in status and not condition(status, "StartedOver")
