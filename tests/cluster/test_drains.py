"""Jobs with no storage, so that a lost copy of the state would show as a job that starts over."""

import json

import pytest

from testbed.cluster.jobs import LIGHT, Job, condition, members
from testbed.cluster.kubectl import Refusal
from tests.cluster.test_disruptions import cordoned, node_of

pytestmark = pytest.mark.cluster


def evict(job, name):
    """As `kubectl drain` does. Returns whether the budget allowed it."""
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    path = f"/api/v1/namespaces/{job.kubectl.namespace}/pods/{name}/eviction"
    try:
        job.kubectl("create", "--raw", path, "-f", "-", stdin=json.dumps(eviction))
    except Refusal as refusal:
        assert "disruption budget" in str(refusal)
        return False
    return True


def hold_newcomers(job, held):
    """Stands for an image that takes minutes to pull."""
    job.patch(template={"metadata": {"annotations": {"hold": "yes" if held else None}}})
    job.signal("hold=no")


def assert_lost_nothing(job, digest):
    status = job.finish()
    assert status["digest"] == digest and not condition(status, "StartedOver") and "lastFailure" not in status


def test_the_last_copy_is_not_evicted_until_a_slow_replacement_has_it(module_kubectl, light_digest):
    """Under `sh -c`, where no SIGTERM arrives, and with a user id as OpenShift picks it."""
    shell = {"command": ["sh", "-c", f"{' '.join(LIGHT)}; exit $$?"]}
    user = {"securityContext": {"runAsUser": 1000650000, "runAsGroup": 0}}
    job = Job.train(module_kubectl, "pair", light=True, replicas=2, container=shell, pod=user)
    first, last = sorted(members(status := job.await_group(2)))
    earlier = len(status.get("resizes", []))  # One worker may have begun alone.
    hold_newcomers(job, True)
    job.eventually(lambda: evict(job, first), "an eviction")
    job.await_status(lambda status: members(status) == {last} and len(status["otherWorkers"]) == 1, "a handover")
    job.await_running_pods(2)
    job.await_progress()
    assert not evict(job, last)

    job.signal("hold=no")
    job.eventually(lambda: evict(job, last), "the second eviction")
    status = job.await_status(lambda status: not members(status) & {first, last}, "both to be replaced")
    assert [resize["reason"] for resize in status["resizes"][earlier:]] == ["Preempted", "Replaced", "Preempted"]
    assert_lost_nothing(job, light_digest)


def test_a_sole_worker_moves_off_a_node_that_is_drained(module_kubectl, light_digest):
    job = Job.train(module_kubectl, "single", light=True)
    job.await_group(1)
    ((name, pod),) = job.pods().items()
    module_kubectl("wait", "--for=condition=Ready", f"pod/{name}", "--timeout=120s")
    hold_newcomers(job, True)
    with cordoned(module_kubectl, node := node_of(pod)):
        job.await_running_pods(2)
        assert name in condition(job.await_progress(), "DrainWaits")["message"] and not evict(job, name)
        job.signal("hold=no")
        module_kubectl("drain", node, f"--pod-selector=virtualflow.dev/job={job.name}", "--timeout=180s")
    assert [resize["reason"] for resize in job.await_group(1, without=[name])["resizes"]] == ["Moved"]
    assert_lost_nothing(job, light_digest)


def test_on_the_hosts_network_each_worker_gets_a_node_and_one_too_many_says_why_it_waits(module_kubectl, light_digest):
    nodes = len(module_kubectl.items("nodes"))
    job = Job.train(module_kubectl, "host", light=True, replicas=nodes + 1, pod={"hostNetwork": True})
    assert "With hostNetwork a node takes one worker" in job.await_obstacle("Unschedulable")
    job.await_group(nodes)
    assert_lost_nothing(job, light_digest)


def test_a_foreground_deletion_returns_when_the_pods_have_gone(module_kubectl):
    job = Job.train(module_kubectl, "doomed", light=True)
    job.await_group(1)
    module_kubectl("delete", "vfj", job.name, "--cascade=foreground", "--timeout=120s")
    assert not job.pods()
