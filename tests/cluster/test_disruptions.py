"""One job on a volume, disturbed in every way. Each test leaves it training on two workers; the last lets it finish."""

import contextlib
import shlex
import subprocess

import pytest

from testbed.cluster.jobs import Job, members
from testbed.cluster.kubectl import TRAINER_IMAGE, eventually, setting
from testbed.cluster.light_script import STEPS

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def job(module_kubectl, claim):
    job = Job.train(module_kubectl, "spot", light=True, replicas=2, checkpoint={"claimName": claim})
    job.await_group(2)
    return job


def node_of(pod):
    return pod["spec"]["nodeName"]


@contextlib.contextmanager
def cordoned(kubectl, node):
    kubectl("cordon", node)
    try:
        yield
    finally:
        kubectl("uncordon", node)


def members_by_node(job):
    group, nodes = members(job.status()), {}
    for name, pod in job.pods().items():
        if name in group:
            nodes.setdefault(node_of(pod), []).append(name)
    return nodes


def spread(job):
    """Puts the two workers on different nodes, and returns the worker on each."""
    if sum(not node["spec"].get("taints") for node in job.kubectl.items("nodes")) < 2:
        pytest.skip("needs two nodes that can run pods")
    if len(nodes := members_by_node(job)) == 1:
        ((node, (_, victim)),) = nodes.items()
        with cordoned(job.kubectl, node):
            job.kubectl("delete", "pod", victim, "--wait=false")
            job.await_group(2, without=[victim])
    return {node: name for node, (name,) in members_by_node(job).items()}


def assert_replaced(job, victim, before, reason):
    """The other worker trained on in its pod, and nothing counted as a crash."""
    status = job.await_group(2, without=[victim])
    (survivor,) = members(status) & before.keys()
    assert job.uids()[survivor] == before[survivor]
    assert [(r["from"], r["to"], r["reason"]) for r in status["resizes"][-2:]] == [(2, 1, reason), (1, 2, "Replaced")]
    assert "lastFailure" not in status


def test_a_drained_node_hands_over(job):
    node, victim = min(spread(job).items())
    before = job.uids()
    with cordoned(job.kubectl, node):
        job.kubectl("drain", node, f"--pod-selector=virtualflow.dev/job={job.name}", "--timeout=180s")
        assert_replaced(job, victim, before, "Preempted")
    assert node not in members_by_node(job)


def test_a_deleted_chief_hands_over(job):
    before = job.uids()
    (chief,) = (worker["name"] for worker in job.status()["workers"] if worker.get("chief"))
    with contextlib.ExitStack() as stack:
        if len(nodes := list(members_by_node(job))) == 1 and len(job.kubectl.items("nodes")) > 1:
            stack.enter_context(cordoned(job.kubectl, nodes[0]))  # Saves the next test from moving a worker.
        job.kubectl("delete", "pod", chief, "--wait=false")
        assert_replaced(job, chief, before, "Preempted")


def test_a_node_that_is_cut_off_with_a_worker_and_the_leading_operator_loses_both_roles(job, release):
    link = shlex.split(setting("LINK_COMMAND", "a command that takes a node's name, and `down` or `up`"))
    assert len({node_of(pod) for pod in release.pods()}) == 2
    node = node_of(leader := release.leader())
    victim = spread(job)[node]
    before = job.uids()
    job.patch(silenceSeconds=8)
    subprocess.run([*link, node, "down"], check=True)
    try:
        job.eventually(lambda: any(victim in message for message in job.events("WorkerSilent")), "silence")
        job.patch(silenceSeconds=120)
        assert_replaced(job, victim, before, "WorkerLost")
        assert "deletionTimestamp" in job.pods()[victim]["metadata"]
    finally:
        subprocess.run([*link, node, "up"], check=True)
    job.eventually(lambda: victim not in job.pods(), "the node to come back and end its pod")
    job.await_progress()
    assert release.leader()["metadata"]["name"] != leader["metadata"]["name"]


def test_an_operator_killed_in_mid_resize_carries_on_with_the_same_pods(job, release):
    old = members(job.status())
    job.patch(replicas=3, template={"metadata": {"annotations": {"hold": "yes"}}})
    job.await_running_pods(3)
    before = job.uids()
    operator = release.leader()
    release.kubectl("delete", "pod", operator["metadata"]["name"], "--force", "--grace-period=0")
    assert job.status()["phase"] == "Resizing"
    job.signal("hold=no")

    status = job.await_group(3)
    assert job.uids() == before and old < members(status)
    assert (status["resizes"][-1]["from"], status["resizes"][-1]["reason"]) == (2, "Scaled")
    job.patch(replicas=2, template={"metadata": {"annotations": {"hold": None}}})
    job.await_group(2)
    job.await_running_pods(2)


def test_a_helm_upgrade_disturbs_no_job(job, release):
    before, membership, operator = job.uids(), job.status()["membership"], release.leader()
    release.install("podAnnotations.upgraded=once")
    assert operator["metadata"]["uid"] not in [pod["metadata"]["uid"] for pod in release.pods()]
    assert job.await_progress()["membership"] == membership  # Only an operator with the old key can read the step.
    assert job.uids() == before


def test_suspend_frees_every_pod_and_resume_starts_at_the_same_step(job):
    job.patch(suspend=True)
    suspended = job.await_phase("Suspended")
    assert not job.pods()
    assert suspended["checkpointStep"] == suspended["step"] > 0
    job.patch(suspend=False)
    resizes = job.await_group(2)["resizes"]
    assert [resize["step"] for resize in resizes if resize["reason"] == "Resumed"] == [suspended["step"]]


def test_the_result_is_the_undisturbed_one_and_its_files_outlive_the_job(job, claim, light_digest):
    status = job.finish()
    assert (status["digest"], status["step"]) == (light_digest, STEPS)

    kubectl = job.kubectl
    kubectl("delete", "vfj", job.name)
    eventually(lambda: not job.pods(), "the pods to go with their job")
    command = f"cd /files/{kubectl.namespace}/{job.name}/*Z-*/ && cat output/digest.txt && echo && ls checkpoints"
    mount = {"name": "files", "mountPath": "/files"}
    reader = {"name": "reader", "image": TRAINER_IMAGE, "command": ["sh", "-c", command], "volumeMounts": [mount]}
    volumes = [{"name": "files", "persistentVolumeClaim": {"claimName": claim}}]
    spec = {"restartPolicy": "Never", "containers": [reader], "volumes": volumes}
    kubectl.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "reader"}, "spec": spec})
    eventually(lambda: kubectl.get("pod", "reader")["status"]["phase"] in ("Succeeded", "Failed"), "the reader")
    digest, *checkpoints = kubectl("logs", "reader").splitlines()
    assert digest == light_digest
    assert len(checkpoints) >= 2
