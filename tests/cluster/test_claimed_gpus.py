"""Devices of Dynamic Resource Allocation. The scheduler allocates them, but with no driver no pod starts."""

import json

import pytest

from testbed.cluster.jobs import Job, manifest
from testbed.cluster.pools import Pool

pytestmark = pytest.mark.cluster

DRIVER = "gpu.nvidia.com"


def resource(kind, name, spec):
    return {"apiVersion": "resource.k8s.io/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}


@pytest.fixture
def five_gpus(kubectl):
    node = kubectl.items("nodes")[0]["metadata"]["name"]
    devices = [{"name": f"gpu-{index}", "attributes": {"type": {"string": "gpu"}}} for index in range(5)]
    offer = {"driver": DRIVER, "nodeName": node, "pool": {"name": node, "generation": 1, "resourceSliceCount": 1}}
    selector = {"cel": {"expression": f"device.driver == '{DRIVER}'"}}
    kubectl.apply(
        resource("DeviceClass", DRIVER, {"selectors": [selector]}),
        resource("ResourceSlice", kubectl.namespace, offer | {"devices": devices}),
    )
    for count in (1, 2):
        request = {"name": "gpus", "exactly": {"deviceClassName": DRIVER, "count": count}}
        kubectl.apply(
            resource("ResourceClaimTemplate", f"gpus-{count}", {"spec": {"devices": {"requests": [request]}}})
        )
    yield
    kubectl("delete", f"deviceclass/{DRIVER}", f"resourceslice/{kubectl.namespace}")


def claiming(name, count, **spec):
    claim = {"name": "gpus", "resourceClaimTemplateName": f"gpus-{count}"}
    pod = {"resourceClaims": [claim], "terminationGracePeriodSeconds": 1}
    return manifest(name, {"resources": {"claims": [{"name": "gpus"}]}}, pod, **spec)


def test_a_pool_counts_claimed_gpus_in_its_capacity_its_grants_and_what_others_hold(kubectl, five_gpus):
    Job.apply(kubectl, claiming("outsider", 1))
    with Pool(kubectl, policy="fair", growSeconds=0) as pool:
        pool.await_status(capacity=4)
        job = Job.apply(kubectl, claiming("member", 2, replicas=4, pool=pool.name))
        pool.await_status(capacity=4, granted=4, used=4)
        pods = job.pods()
        assert job.status()["grant"]["workers"] == len(pods) == 2
    for pod in pods.values():
        env = {variable["name"]: variable.get("value") for variable in pod["spec"]["containers"][0]["env"]}
        assert json.loads(env["VIRTUALFLOW_WORKER"])["givenGpu"]
