"""The requests that a job's backend makes, against a client that records them."""

import asyncio
import json

import pytest

from tests.operator.kube.builders import job_resource, stored_pod
from virtualflow_operator.control.backend import Conflict
from virtualflow_operator.kube.client import Client, Rejected, Unavailable
from virtualflow_operator.kube.jobs.backend import KubeBackend
from virtualflow_operator.kube.jobs.cache import JobCache
from virtualflow_operator.kube.jobs.orphans import Orphans
from virtualflow_operator.kube.settings import OperatorSettings
from virtualflow_operator.reconcile.view import Placement

SETTINGS = OperatorSettings(network_policy_from="operator", disruption_budgets=True)


class RecordingClient(Client):
    """Stores one job. A request that is named in `errors` fails once."""

    def __init__(self):
        self.job, self.sent, self.bodies, self.errors = job_resource(), [], [], {}

    async def request(self, method, path, body=None, *content_type, **query):
        plural = path.partition("/namespaces/team/")[2].partition("/")[0]
        self.sent.append(request := f"{method} {plural}")
        self.bodies.append(body)
        if error := self.errors.pop(request, None):
            raise error
        if request == "PATCH virtualflowjobs":
            self.job = job_resource(version=int(body[0]["value"]) + 1) | {"status": body[-1]["value"]}
        if request == "DELETE pods":
            return stored_pod(version=2, metadata={"deletionGracePeriodSeconds": body["gracePeriodSeconds"]})
        return stored_pod() if plural == "pods" else self.job


@pytest.fixture
def client():
    return RecordingClient()


@pytest.fixture
def cache(client):
    (cache := JobCache()).see_job(client.job)
    return cache


@pytest.fixture
def backend(client, cache):
    return KubeBackend(client, cache, "key", SETTINGS, lambda type: {"gpu": type}, None)


def write_status(backend, guarded):
    job = asyncio.run(backend.read_job())
    status = job.status.model_copy(deep=True)
    status.ledger.guarded = guarded
    asyncio.run(backend.write_status(job, status))


def test_a_pod_follows_its_secret_and_policy_and_is_removed_once(client, cache, backend):
    asyncio.run(backend.create_worker(job := cache.parsed(), 0, Placement(type="A100")))
    assert client.bodies[-1]["spec"]["nodeSelector"] == {"gpu": "A100"}
    assert [worker.id for worker in asyncio.run(backend.list_workers(job))] == [0]
    for _ in range(2):
        asyncio.run(backend.remove_worker(job, 0))
    assert client.sent == ["POST secrets", "PATCH networkpolicies", "POST pods", "DELETE pods"]


def test_a_pod_whose_creation_got_no_answer_is_looked_up(client, cache, backend):
    client.errors["POST pods"] = Unavailable()
    with pytest.raises(Unavailable):
        asyncio.run(backend.create_worker(cache.parsed(), 0, Placement()))
    assert [worker.id for worker in asyncio.run(backend.list_workers(cache.parsed()))] == [0]


def test_the_budget_is_written_before_the_status_and_only_when_it_changes(client, backend):
    for guarded in (False, True, True, False):
        write_status(backend, guarded)
    status, budget = "PATCH virtualflowjobs", "PATCH poddisruptionbudgets"
    assert client.sent == [status, budget, status, status, budget, status]
    assert [client.bodies[index]["spec"]["minAvailable"] for index in (1, 4)] == [1, 0]


def test_a_budget_that_is_refused_is_an_event_and_holds_up_no_status(client, backend):
    client.errors["PATCH poddisruptionbudgets"] = Rejected(403, json.dumps({"message": "forbidden"}).encode())
    write_status(backend, True)
    assert client.sent[1:] == ["POST events", "PATCH virtualflowjobs"]
    assert client.bodies[1]["reason"] == "NoDisruptionBudget"


def test_after_a_conflict_the_job_is_read_from_the_server(client, backend):
    client.errors["PATCH virtualflowjobs"], client.job = Rejected(409, b""), job_resource(version=5)
    with pytest.raises(Conflict):
        write_status(backend, False)
    assert asyncio.run(backend.read_job()).metadata.resource_version == "5"


def test_a_stall_is_reported_once_and_cleared(client, backend):
    for _ in range(2):
        asyncio.run(backend.stored.report_stall("ReconcileError", "the cause"))
    assert [condition["type"] for condition in client.job["status"]["conditions"]] == ["Stalled"]
    asyncio.run(backend.stored.clear_stall())
    assert client.sent == ["PATCH virtualflowjobs", "POST events", "PATCH virtualflowjobs"]
    assert client.job["status"]["conditions"] == []


def test_the_pods_of_a_deleted_job_get_a_shorter_grace_period(client, cache):
    async def scenario():
        cache.see_pod(0, stored_pod(metadata={"deletionGracePeriodSeconds": 300}))
        (orphans := Orphans(client)).hurry_if_orphaned(cache, 0)
        assert not orphans.tasks
        cache.forget_job()
        orphans.hurry_if_orphaned(cache, 0)
        await asyncio.gather(*orphans.tasks)

    asyncio.run(scenario())
    assert client.bodies == [{"gracePeriodSeconds": 30, "preconditions": {"uid": "pod-0"}}]
