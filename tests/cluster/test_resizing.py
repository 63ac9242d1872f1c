"""One job, resized in every way. The last test lets it finish."""

import json

import pytest

from testbed.cluster.jobs import STEPS, Job, condition, members
from testbed.cluster.kubectl import TRAINER_IMAGE

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def job(module_kubectl):
    sidecar = {"name": "sleeper", "image": TRAINER_IMAGE, "command": ["sleep", "3600"]}
    job = Job.train(module_kubectl, "elastic", sidecars=[sidecar])
    job.await_group(1)
    return job


def test_survivors_keep_their_pods_through_3_1_2_and_events_tell_each_resize(job):
    first = job.uids()
    for size in (3, 1, 2):
        job.await_progress()
        job.scale(size)
        status = job.await_group(size)
        assert set(job.await_running_pods(size)) == members(status)
        assert first.items() <= job.uids().items()
        assert sum(worker["virtualNodes"] for worker in status["workers"]) == 8

    # Two newcomers may be ready at different times, and then join one after the other.
    assert [resize["to"] for resize in status["resizes"]] in ([3, 1, 2], [2, 3, 1, 2])
    told = [f"From {r['from']} to {r['to']} worker(s) at step {r['step']} (Scaled)." for r in status["resizes"]]
    assert sorted(job.events("Resized")) == sorted(told)
    assert status["failures"] == 0 and status["metrics"]["loss"] > 0 and status["examplesPerSecond"] > 0


def test_quick_patches_end_with_exactly_the_last_size(kubectl):
    job = Job.train(kubectl, "patched", light=True, replicas=2)  # A job of its own, whose workers start at little cost.
    job.await_group(2)
    for size in (2, 8, 1, 4):
        job.patch(replicas=size)
    status = job.await_group(4)
    assert set(job.await_running_pods(4)) == members(status)
    assert status["failures"] == 0


def test_neither_a_pending_gpu_pod_nor_a_sidecar_holds_up_the_undisturbed_result(job, undisturbed_digest):
    job.scale(2)
    group = members(job.await_group(2))
    resources = {"limits": {"nvidia.com/gpu": 999}}
    patch = [
        {"op": "add", "path": "/spec/template/spec/containers/0/resources", "value": resources},
        {"op": "add", "path": "/spec/replicas", "value": 3},
    ]
    job.kubectl("patch", "vfj", job.name, "--type=json", "-p", json.dumps(patch))
    assert "nvidia.com/gpu" in job.await_obstacle("Unschedulable")
    job.await_progress()
    assert [pod["status"]["phase"] for pod in job.pods().values()].count("Pending") == 1

    status = job.finish()
    assert condition(status, "Complete")["status"] == "True"
    assert (status["digest"], status["step"], members(status)) == (undisturbed_digest, STEPS, group)
    job.eventually(lambda: not job.pods(), "the sidecars and the pending pod to be removed")
