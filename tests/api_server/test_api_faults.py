"""An operator that reaches the API server through a proxy that fails."""

import contextlib
import json
import re
import signal

import pytest

from testbed.cluster.jobs import condition
from testbed.cluster.kubectl import eventually
from tests.api_server.flaky_api import FlakyApi
from tests.api_server.processes import Job, manifest, running_operator

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def proxy(module_kubectl, tmp_path_factory):
    folder = tmp_path_factory.mktemp("operator")
    with contextlib.closing(FlakyApi(module_kubectl.kubeconfig)) as proxy:
        (folder / "kubeconfig").write_text(json.dumps(proxy.kubeconfig()))
        with running_operator(folder, "kubeconfig", module_kubectl.namespace) as operator:
            yield proxy
            assert operator.poll() is None


@pytest.fixture
def api(proxy):
    proxy.fired.clear()
    yield proxy
    proxy.fault = lambda request: None


@pytest.fixture
def start(kubectl, tmp_path):
    """Starts a replica for the test's own namespace, behind a proxy of its own."""

    def start(name, fault=lambda request: None):
        proxy = stack.enter_context(contextlib.closing(FlakyApi(kubectl.kubeconfig)))
        proxy.fault = fault
        (folder := tmp_path / name).mkdir()
        (folder / "kubeconfig").write_text(json.dumps(proxy.kubeconfig()))
        flags = [f"--pod-name={name}", f"--lease={kubectl.namespace}/lead"]
        return stack.enter_context(running_operator(folder, "kubeconfig", kubectl.namespace, *flags)), proxy

    with contextlib.ExitStack() as stack:
        yield start


def holder(kubectl):
    return (kubectl.get("lease", "lead") or {}).get("spec", {}).get("holderIdentity", "").partition("_")[0]


def test_kopf_does_all_the_watching_in_its_namespace_alone_and_leaves_no_mark(start, kubectl):
    asked = []
    start(
        "alone", lambda r: asked.append((r.headers["User-Agent"].split("/")[0], r.method, r.path, "watch" in r.query))
    )
    job = Job.apply(kubectl, manifest("unmarked"))
    (pod,) = job.await_running_pods(1).values()
    job.await_status(lambda status: [w["state"] for w in status["otherWorkers"]] == ["Starting"], "its worker")

    watches = {(agent, path.partition("/namespaces/")[2]) for agent, _, path, watch in asked if watch}
    assert watches == {("kopf", f"{kubectl.namespace}/{plural}") for plural in ("virtualflowjobs", "pods")}
    assert {agent for agent, method, _, _ in asked if method != "GET"} == {"virtualflow"}
    beyond = {path for _, _, path, _ in asked if f"/namespaces/{kubectl.namespace}/" not in path}
    assert all(re.fullmatch(r"/api(/v1)?|/apis(/[^/]+/[^/]+)?", path) for path in beyond)  # Anyone may read those.
    for resource in (kubectl.get("vfj", job.name), pod):
        assert "finalizers" not in resource["metadata"] and "kopf" not in json.dumps(resource)


def test_a_replica_ends_and_frees_the_lease_if_kopf_cannot_go_on_watching(start, kubectl):
    process, api = start("first")
    eventually(lambda: holder(kubectl) == "first", "a leader")
    api.fault = lambda request: "broken watch" if "watch" in request.query else None
    api.cut_watches()
    assert (process.wait(60), holder(kubectl)) == (1, "") and api.fired["broken watch"]


def test_a_replica_starts_again_when_the_crd_that_it_lacked_is_installed(start):
    process, api = start("early", lambda request: 404 if request.path.startswith("/apis/virtualflow.dev") else None)
    eventually(lambda: api.fired[404] >= 5, "the operator to miss the CRD")
    assert process.poll() is None
    api.fault = lambda request: None
    assert process.wait(60) == 1


@pytest.mark.parametrize("code", [503, 401])
def test_what_changed_during_an_outage_is_found_after_the_watches_expired(api, module_kubectl, code):
    job = Job.apply(module_kubectl, manifest("patient", replicas=2))
    victim, survivor = job.await_running_pods(2)
    before = job.uids()

    api.fault = lambda request: code
    api.cut_watches()
    module_kubectl("delete", "pod", victim)
    newcomer = Job.apply(module_kubectl, manifest("meanwhile", suspend=True))
    eventually(lambda: api.fired[code] >= 4, "the operator to meet the outage")
    expired = set()

    def expire_each_watch_once(request):
        if "watch" in request.query and request.path not in expired:
            expired.add(request.path)
            return "expired"

    api.fault = expire_each_watch_once
    newcomer.await_phase("Suspended")
    assert victim not in job.await_running_pods(2)
    assert job.uids()[survivor] == before[survivor]
    assert api.fired["expired"] == 2
    module_kubectl("delete", "vfj", "patient", "meanwhile", "--cascade=foreground")


def test_throttling_conflicts_and_lost_answers_leave_exactly_the_pods_asked_for(api, module_kubectl):
    faults = {"status": [409, 429, "answer lost", 500, 409], "pods": [429, "answer lost"]}

    def next_fault(request):
        left = faults.get(request.path.rpartition("/")[2])
        return left.pop(0) if left and request.method != "GET" else None

    api.fault = next_fault
    job = Job.apply(module_kubectl, manifest("jostled", replicas=3))
    job.await_running_pods(3)
    assert not any(faults.values())
    status = job.await_status(lambda status: len(status["otherWorkers"]) == 3, "3 workers")
    assert {worker["name"] for worker in status["otherWorkers"]} == job.pods().keys()
    module_kubectl("delete", "vfj", "jostled")


def test_a_job_that_keeps_failing_says_why_and_stalls_no_other(api, module_kubectl):
    job = Job.apply(module_kubectl, manifest("wedged", replicas=2))
    job.await_running_pods(2)
    api.fault = lambda request: 403 if request.method == "DELETE" else None
    job.scale(1)
    stalled = job.eventually(lambda: condition(job.status(), "Stalled"), "a word on why")
    assert "injected by the test" in stalled["message"]
    Job.apply(module_kubectl, manifest("bystander", suspend=True)).await_phase("Suspended")

    api.fault = lambda request: None
    job.await_running_pods(1)
    job.eventually(lambda: not condition(job.status(), "Stalled"), "the condition to clear")
    module_kubectl("delete", "vfj", "wedged")


def test_an_idle_job_costs_no_write_even_through_a_relisting(api, module_kubectl):
    job = Job.apply(module_kubectl, manifest("idle"))
    job.await_running_pods(1)
    job.await_status(lambda status: [w["state"] for w in status["otherWorkers"]] == ["Starting"], "its worker")
    eventually(lambda: len(module_kubectl.items("pods")) == 1, "other jobs' pods to go")
    writes = api.writes

    def expire_watches_until_two_listings(request):
        if "watch" in request.query:
            return "expired" if api.fired["listed"] < 2 else None
        return "listed" if request.path.endswith("/pods") and request.headers["User-Agent"] == "virtualflow" else None

    api.fault = expire_watches_until_two_listings
    api.cut_watches()
    eventually(lambda: api.fired["listed"] >= 2, "two listings")
    assert api.writes == writes


def test_a_frozen_leader_is_replaced_and_on_waking_writes_nothing_and_exits(start, kubectl):
    old, old_api = start("old")
    job = Job.apply(kubectl, manifest("led"))
    job.await_running_pods(1)
    new, new_api = start("new", lambda request: "watched" if "watch" in request.query else None)
    eventually(lambda: new_api.fired["watched"] >= 2, "the standby to watch")
    assert new_api.writes == 0
    assert holder(kubectl) == "old"

    old.send_signal(signal.SIGSTOP)
    job.scale(2)
    pods = job.await_running_pods(2)
    assert holder(kubectl) == "new"
    asked = []
    old_api.fault = lambda request: asked.append((request.method, request.path))
    old.send_signal(signal.SIGCONT)
    assert old.wait(60) == 1
    assert [path for method, path in asked if method != "GET" and "leases" not in path] == []
    assert job.pods().keys() == pods.keys() and holder(kubectl) == "new"

    new.terminate()
    assert (new.wait(60), holder(kubectl)) == (0, "")
