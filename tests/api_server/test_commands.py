"""The commands that manage jobs, against an API server and an operator."""

import json

import pytest

from tests.api_server.processes import Job, manifest, running_operator
from tests.cli.in_process import call
from tests.cli.test_completing import completed
from virtualflow_client import Cluster

pytestmark = pytest.mark.cluster


def test_jobs_are_listed_completed_suspended_and_deleted(kubectl, tmp_path):
    def run(*words):
        return call(*words, "-n", kubectl.namespace, "--kubeconfig", kubectl.kubeconfig)

    assert (
        f"no job in the namespace {kubectl.namespace}" in run("list").stderr and run("list", "--json").stdout == "[]\n"
    )
    with running_operator(tmp_path, kubectl.kubeconfig, kubectl.namespace):
        job = Job.apply(kubectl, manifest("second", replicas=2, checkpoint={"uri": "s3://bucket/runs"}))
        Job.apply(kubectl, manifest("first", suspend=True)).await_phase("Suspended")
        job.eventually(lambda: len(kubectl.pods("virtualflow.dev/job=second")) == 2, "its pods")
        assert [line.split()[:5] for line in run("list").stdout.splitlines()] == [
            ["NAME", "PHASE", "WORKERS", "STEP", "LEFT"],
            ["first", "Suspended", "0/1", "0", "-"],
            ["second", "Pending", "0/2", "0", "-"],
        ]
        done = run("suspend", "vfj/second")
        assert (done.stdout, done.stderr) == ("second suspended at step 0\n", "") and not job.pods()

    assert [each["metadata"]["name"] for each in json.loads(run("list", "--json").stdout)] == ["first", "second"]
    assert [kubectl.namespace, "first"] in [line.split()[:2] for line in run("list", "-A").stdout.splitlines()]
    found = [
        each
        for each in Cluster("default", kubeconfig=kubectl.kubeconfig).list(True)
        if each.namespace == kubectl.namespace
    ]
    assert [each.status().phase for each in found] == ["Suspended"] * 2
    typed = [f"virtualflow logs -n {kubectl.namespace} vfj/s"]
    assert list(completed("bash", tmp_path, typed, KUBECONFIG=kubectl.kubeconfig)) == [typed[0][12:] + "econd"]

    assert f"stay in s3://bucket/runs/{kubectl.namespace}/second/" in run("delete", "vfj/second").stdout
    assert not kubectl.get("vfj", "second") and "not found" in run("delete", "vfj/second").stderr
