"""Against the stand-in for Kueue. The template carries the gate and the finalizer that Kueue's webhook would add."""

import contextlib
import json
import shlex
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from testbed.cluster.jobs import Job, condition, members
from testbed.cluster.kubectl import Refusal, setting
from testbed.kueue import FINALIZER, GATE, GROUP, PREFIX, Kueue
from tests.cluster.test_disruptions import cordoned, node_of

pytestmark = pytest.mark.cluster

LABELS = {f"{PREFIX}/queue-name": "research", f"{PREFIX}/priority-class": "low"}


class RealPods:
    def __init__(self, kubectl):
        self._kubectl = kubectl

    def ungate(self, name):
        self._patch(name, {"spec": {"schedulingGates": None}})

    def finalize(self, name):
        self._patch(name, {"metadata": {"finalizers": None}})

    def delete(self, name):
        self._kubectl("delete", "pod", name, "--wait=false", "--ignore-not-found")

    def _patch(self, name, patch):
        with contextlib.suppress(Refusal):  # The pod has gone, or else the next pass tries again.
            self._kubectl("patch", "pod", name, "--type=merge", "-p", json.dumps(patch))


@pytest.fixture
def kueue(kubectl):
    kueue, done = Kueue(RealPods(kubectl), quota=0), threading.Event()

    def serve():
        while not done.wait(0.3):
            kueue.reconcile(kubectl.items("pods", "--sort-by=.metadata.creationTimestamp"), time.monotonic())

    with ThreadPoolExecutor() as threads:
        serving = threads.submit(serve)
        yield kueue
        done.set()
        serving.result()
    assert not kueue.complaints


def queue(kubectl, name, pod=None, **spec):
    pod = {"schedulingGates": [GATE]} | (pod or {})
    return Job.train(kubectl, name, light=True, labels=LABELS, pod=pod, metadata={"finalizers": [FINALIZER]}, **spec)


def gang_of(job):
    return {name: pod for name, pod in job.pods().items() if GROUP in pod["metadata"]["labels"]}


def assert_is_whole(job, kueue, without):
    assert members(job.await_group(2, without)) == gang_of(job).keys()
    [workload] = [workload for workload in kueue.workloads.values() if workload.admitted]
    job.eventually(lambda: workload.unready_since is None, "Kueue to see the pods ready")
    assert workload.quota == 2


def test_a_gang_is_admitted_grows_and_stays_whole_through_a_drain_and_a_scale_down(kubectl, kueue, light_digest):
    job = queue(kubectl, "queued", replicas=3, minReplicas=2, activeDeadlineSeconds=1)
    assert "Kueue has yet to admit it, in the queue research" in job.await_obstacle("SchedulingGated")
    time.sleep(2)
    job.patch(activeDeadlineSeconds=None)
    gang = gang_of(job)
    assert len(gang) == len(job.pods()) == 2 and job.await_phase("Pending")

    kueue.quota = 3
    [single] = members(job.await_group(3)) - gang.keys()
    assert {key: value for key, value in job.pods()[single]["metadata"]["labels"].items() if PREFIX in key} == LABELS

    kueue.quota = 0  # Whatever the job gives up goes to others.
    node = node_of(job.pods()["queued-0"])
    with cordoned(kubectl, node):
        selector = "--pod-selector=virtualflow.dev/job=queued,virtualflow.dev/worker=0"
        kubectl("drain", node, selector, "--timeout=120s")
    assert [r["reason"] for r in job.await_group(3, without=["queued-0"])["resizes"][-2:]] == ["Preempted", "Replaced"]

    job.scale(2)
    job.eventually(lambda: single not in job.pods(), "the single worker to leave")
    assert_is_whole(job, kueue, without=["queued-0"])
    status = job.finish()
    assert status["digest"] == light_digest and "lastFailure" not in status and not condition(status, "StartedOver")
    job.eventually(lambda: not kueue.used, "the quota to be given back")


def test_a_pod_on_a_lost_node_is_replaced_in_its_gang_and_a_deleted_job_leaves_nothing(kubectl, kueue, release):
    link = shlex.split(setting("LINK_COMMAND", "a command that takes a node's name, and `down` or `up`"))
    spread = {"topologyKey": "kubernetes.io/hostname", "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}
    spread |= {"labelSelector": {"matchLabels": {"virtualflow.dev/job": "cut"}}}
    kueue.quota = 2
    job = queue(kubectl, "cut", {"topologySpreadConstraints": [spread]}, replicas=2, minReplicas=2)
    job.await_group(2)
    spared = node_of(release.leader())
    [(victim, node)] = [(name, node_of(pod)) for name, pod in job.pods().items() if node_of(pod) != spared]

    kueue.quota = 0
    job.patch(silenceSeconds=4)
    subprocess.run([*link, node, "down"], check=True)
    try:
        job.eventually(lambda: any(victim in message for message in job.events("WorkerSilent")), "silence")
        job.patch(silenceSeconds=120)
        job.eventually(lambda: gang_of(job).get("cut-2", {}).get("spec", {}).get("nodeName"), "a replacement")
        assert victim not in job.pods() and node in str(job.pods()["cut-2"]["spec"]["affinity"])
    finally:
        subprocess.run([*link, node, "up"], check=True)
    assert_is_whole(job, kueue, without=[victim])

    kubectl("delete", "vfj", "cut")
    job.eventually(lambda: not job.pods() and not kueue.used, "its pods to go, and its quota to be given back")
