import json

import pytest

from testbed.cluster.jobs import Job, condition, manifest
from testbed.cluster.kubectl import Refusal
from testbed.cluster.pools import LABEL, PodCensus, Pool, advertised, gpus

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def nodes(release):
    with advertised(release.kubectl, 3) as nodes:
        yield nodes


def train(pool, name, **spec):
    job = Job.train(pool.kubectl, name, pool=pool.name, suspend=True, **spec)
    patch = [
        {"op": "add", "path": "/spec/template/spec/containers/0/resources", "value": gpus(1)["resources"]},
        {"op": "add", "path": "/spec/suspend", "value": False},
    ]
    pool.kubectl("patch", "vfj", name, "--type=json", "-p", json.dumps(patch))
    return job


def await_grant(job, workers, reason):
    def granted(status):
        return {"workers": workers, "reason": reason}.items() <= status.get("grant", {}).items()

    return job.await_status(granted, f"a grant of {workers} ({reason})")


def test_a_job_gives_way_to_an_important_one_and_comes_back_across_a_restart(
    release,
    module_kubectl,
    nodes,
    claim,
    undisturbed_digest,
):
    with Pool(module_kubectl, capacity=2, policy="fair") as pool, PodCensus(module_kubectl) as census:
        background = train(pool, "background", replicas=2, checkpoint={"claimName": claim})
        background.await_group(2)
        operator = release.leader()
        important = train(pool, "important", priority=10)
        await_grant(background, 1, "Shared")
        release.kubectl("delete", "pod", operator["metadata"]["name"], "--grace-period=1")
        important.await_group(1)
        assert operator["metadata"]["uid"] not in [pod["metadata"]["uid"] for pod in release.pods()]

        pool.patch(capacity=1)
        await_grant(background, 0, "Preempted")
        stopped = background.await_phase("Pending")
        assert not background.pods() and stopped["checkpointStep"] == stopped["step"] > 0
        pool.await_status(capacity=1, used=1, running=1, queued=1)
        pool.patch(capacity=2)
        assert background.await_group(1)["resizes"][-1]["step"] == stopped["step"]

        assert important.finish()["digest"] == undisturbed_digest
        background.await_group(2)
        status = background.finish()
    assert status["digest"] == undisturbed_digest and status["failures"] == 0
    assert [resize["to"] for resize in status["resizes"]][-4:] == [1, 0, 1, 2]
    assert census.most == 2 and len(census.names) >= 5
    # The script sleeps in a callback, which is time that no further worker would save.
    assert stopped["timings"][-1]["otherSeconds"] > 0.4
    assert module_kubectl.get("vfj", "background")["metadata"]["generation"] == 2


def test_a_pool_follows_its_nodes_and_the_pods_of_others(kubectl, nodes):
    kubectl("label", "node", nodes[0], f"{LABEL}=yes")
    with Pool(kubectl, nodeSelector={LABEL: "yes"}, policy="fair", growSeconds=0) as pool:
        job = Job.apply(kubectl, manifest("wide", gpus(1), pool=pool.name, replicas=8))
        huge = Job.apply(kubectl, manifest("huge", gpus(4), pool=pool.name))
        assert {pod["spec"]["nodeName"] for pod in job.await_running_pods(3).values()} == {nodes[0]}
        assert "room for 0" in condition(await_grant(huge, 0, "NeverFits"), "WorkersReady")["message"]

        job.scale(1)
        job.await_running_pods(1)
        stranger = manifest("stranger", gpus(2), {"nodeName": nodes[0]})["spec"]["template"]
        kubectl.apply(stranger | {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "stranger"}})
        pool.await_status(capacity=1)
        job.scale(8)
        waiting = Job.apply(kubectl, manifest("waiting", gpus(1), pool=pool.name))
        assert await_grant(waiting, 0, "Queued")["phase"] == "Pending"
        pool.await_status(queued=1)
        header, row = kubectl("get", "vfp", pool.name).splitlines()
        assert header.split()[:7] == ["NAME", "POLICY", "CAPACITY", "GRANTED", "USED", "RUNNING", "QUEUED"]
        assert row.split()[1:7] == ["fair", "1", "1", "1", "1", "1"]

        kubectl("delete", "pod", "stranger")
        await_grant(job, 2, "Shared")
        pool.await_status(capacity=3, used=3, running=2)
        kubectl("label", "node", nodes[0], f"{LABEL}-")
        pool.await_status(capacity=0)
    assert "no VirtualFlowPool" in await_grant(huge, 0, "NoPool")["grant"]["message"]


def test_the_examples_are_accepted_and_mistakes_are_not(kubectl):
    kubectl("apply", "--dry-run=server", "-f", "examples/pools")
    with pytest.raises(Refusal, match=r"spec\.policy.*efficient"):
        Pool(kubectl, policy="fast")
    with pytest.raises(Refusal, match=r"minReplicas is 3, but replicas is 2"):
        kubectl.apply(manifest("a", pool="gpus", replicas=2, minReplicas=3))
    with pytest.raises(Refusal, match="pool cannot be changed"):
        Job.apply(kubectl, manifest("a", suspend=True)).patch(pool="gpus")
