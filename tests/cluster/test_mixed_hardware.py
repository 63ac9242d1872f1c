"""One job on two types of GPU, and all the ways to look at it. The last test lets it finish."""

import base64
import http.client
import json
import socket
import ssl
import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families

from testbed.cluster.jobs import Job, condition, manifest
from testbed.cluster.kubectl import eventually
from testbed.cluster.light_script import STEPS
from testbed.cluster.pools import GPU, TYPE_LABEL, Pool, advertise, advertised, gpus
from testbed.local_job import CLI, virtualflow

pytestmark = pytest.mark.cluster

GROUPS = [{"name": name, "nodeSelector": {TYPE_LABEL: name.upper()}, **gpus(1)} for name in ("v100", "p100")]


@pytest.fixture(scope="module")
def nodes(release):
    """By their type. Each has one GPU."""
    with advertised(release.kubectl, 1) as names:
        if len(names) < 2:
            pytest.skip("needs two nodes")
        nodes = dict(zip(("V100", "P100"), names, strict=False))
        for type, node in nodes.items():
            release.kubectl("label", "node", node, f"{TYPE_LABEL}={type}")
        yield nodes


@pytest.fixture(scope="module")
def job(module_kubectl, nodes):
    return Job.train(module_kubectl, "mixed", light=True, replicas=2, workerGroups=GROUPS, scheduleTimeoutSeconds=3)


def places(job):
    return sorted(pod["spec"].get("nodeName", "") for pod in job.pods().values())


def test_a_pool_gives_a_job_the_types_that_it_may_use(kubectl, nodes):
    with Pool(kubectl, growSeconds=0, typeSpeeds={"V100": 2}) as pool:
        pool.await_status(types={"V100": 1, "P100": 1})
        pinned = manifest("pinned", gpus(1), {"nodeSelector": {TYPE_LABEL: "P100"}}, pool=pool.name, replicas=2)
        jobs = {
            "P100": Job.apply(kubectl, pinned),
            "V100": Job.apply(kubectl, manifest("free", gpus(1), pool=pool.name)),
        }
        for type, job in jobs.items():
            job.await_running_pods(1)
            assert places(job) == [nodes[type]] and job.status()["grant"]["types"] == {type: 1}
        kubectl("delete", "vfj", "--all", "--cascade=foreground")


def test_a_full_group_is_passed_over_and_the_job_spans_both_types(job, nodes):
    job.await_group(2)
    status = job.await_status(lambda s: all("speed" in worker for worker in s["workers"]), "the workers' speeds")
    assert [worker["group"] for worker in status["workers"]] == ["v100", "p100"]
    assert places(job) == sorted(["", *nodes.values()])
    assert all(pod["spec"]["containers"][0]["resources"]["limits"] == {GPU: "1"} for pod in job.pods().values())
    assert condition(status, "GroupPassedOver")["status"] == "True"
    assert "for the worker group(s) v100" in job.kubectl("describe", "vfj", job.name)


def scrape(release, token):
    """As the ServiceMonitor has Prometheus do it."""
    authority = release.kubectl.get("secret", "virtualflow-metrics-certificate")["data"]["ca.crt"]
    context = ssl.create_default_context(cadata=base64.b64decode(authority).decode())
    connection = http.client.HTTPConnection(f"virtualflow-metrics.{release.kubectl.namespace}.svc", 9090)
    plain = socket.create_connection((release.leader()["status"]["podIP"], 9090), 60)
    with context.wrap_socket(plain, server_hostname=connection.host) as connection.sock:
        connection.request("GET", "/metrics", headers={"Authorization": f"Bearer {token}"} if token else {})
        response = connection.getresponse()
        return response.status, response.read().decode()


def test_the_operator_serves_metrics_only_to_their_readers_and_logs_json(release, job):
    operator = release.leader()["metadata"]["name"]
    release.kubectl("create", "serviceaccount", "scraper")
    token = release.kubectl("create", "token", "scraper").strip()
    assert [scrape(release, shown)[0] for shown in (None, "guess", token)] == [401, 401, 403]
    role, account = f"virtualflow-{release.kubectl.namespace}-metrics-reader", f"{release.kubectl.namespace}:scraper"
    job.kubectl(
        "create", "clusterrolebinding", job.kubectl.namespace, f"--clusterrole={role}", f"--serviceaccount={account}"
    )
    job.eventually(lambda: scrape(release, token)[0] == 200, "the binding to count")
    _, text = scrape(release, token)
    release.kubectl("delete", "serviceaccount", "scraper")
    checked = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stderr
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    own = {sample.name: sample.value for sample in samples if sample.labels.get("name") == job.name}
    assert own["virtualflow_job_workers"] == 2 and own["virtualflow_job_planned_steps"] == STEPS

    records = [json.loads(line) for line in release.kubectl("logs", operator).splitlines()]
    assert any(record["job"].endswith(job.name) and "Started" in record["message"] for record in records)


def test_the_group_is_used_again_and_the_job_ends_undisturbed_under_watch(job, nodes, light_digest, tmp_path):
    kubectl = job.kubectl
    target = ["--kubeconfig", kubectl.kubeconfig, "--namespace", kubectl.namespace]
    feed = subprocess.Popen(["kubectl", *target, "get", "vfj", job.name, "-w", "-o", "json"], stdout=subprocess.PIPE)
    with feed, (tmp_path / "screen").open("w") as screen:
        try:
            watch = subprocess.Popen([*CLI, "status", "-", "--watch"], stdin=feed.stdout, stdout=screen)
            advertise(kubectl, nodes["V100"], "2")
            job.await_status(lambda s: [worker["group"] for worker in s["workers"]] == ["v100"] * 2, "a move")
            eventually(lambda: places(job) == [nodes["V100"]] * 2, "the slower GPU to be given up")
            status = job.finish()
            assert watch.wait(60) == 0
        finally:
            feed.terminate()
    assert status["digest"] == light_digest and status["failures"] == 0
    assert condition(status, "GroupPassedOver").get("status") != "True"
    shown = (tmp_path / "screen").read_text()
    assert "group p100" in shown and " left" in shown and shown.endswith(f"digest: {light_digest}\n")

    report = virtualflow("report", "-", "-o", tmp_path / "job.html", input=kubectl("get", "vfj", job.name, "-o=json"))
    assert report.returncode == 0, report.stderr
    assert "(Moved)" in (tmp_path / "job.html").read_text()
