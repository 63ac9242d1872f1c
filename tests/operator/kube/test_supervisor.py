"""Orders of events that a real API server cannot be made to produce on request."""

import asyncio
import contextlib
from datetime import UTC, datetime, timedelta

import pytest

from tests.operator.kube.builders import job_resource, stored_pod
from virtualflow_operator.kube import caches
from virtualflow_operator.kube import supervisor as module
from virtualflow_operator.kube.caches import Caches
from virtualflow_operator.kube.client import JOBS, PODS
from virtualflow_operator.kube.pods import status as pod_status
from virtualflow_operator.kube.settings import OperatorSettings
from virtualflow_operator.kube.supervisor import Supervisor


class ScriptedApi:
    """Lists `items` at `version`, and stores statuses. It holds back the collections in `slow`, and new pods."""

    def __init__(self, pods, jobs):
        self.items, self.version, self.slow = {"pods": pods, JOBS.plural: jobs, "virtualflowpools": []}, 10, set()
        self.caches = Caches(self, lambda wanted: None)
        self.statuses, self.listed, self.created_at = [], [], None

    async def pages(self, path, **query):
        plural = path.rpartition("/")[2]
        await until(lambda: plural not in self.slow)
        items = [o for o in self.items[plural] if "namespaces" not in path or o["metadata"]["namespace"] in path]
        yield {"metadata": {"resourceVersion": str(self.version)}, "items": items}
        self.listed.append(path)

    async def request(self, method, path, body, *args, **query):
        if method == "GET":
            return {"items": []}
        if path.endswith("/status"):
            self.statuses.append(status := body[-1]["value"])
            return job_resource(version=int(body[0]["value"]) + 1) | {"status": status}
        if path.endswith("/pods"):
            if self.created_at is None:
                await asyncio.Event().wait()
            version, self.created_at = self.created_at, None
            return stored_pod(0, version=version)
        return {}

    async def relisted(self, kind):
        """Returns once the collection has been listed again."""
        self.listed.clear()
        await until(lambda: kind.path(None) in self.listed)


async def until(check):
    async with asyncio.timeout(10):
        while not check():
            await asyncio.sleep(0.001)


@contextlib.asynccontextmanager
async def supervising(api, namespaces=()):
    supervisor = Supervisor(api.caches, b"key", list(namespaces), OperatorSettings())
    supervisor.start()
    try:
        yield supervisor
    finally:
        await supervisor.stop()


def workers_in(status):
    return [worker["name"] for worker in status["otherWorkers"]]


def cached_workers(supervisor):
    return [pod.worker for cache in supervisor._index.caches.values() for pod in cache.pods.values()]


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(caches, "CHECK_SECONDS", 0.005)
    monkeypatch.setattr(module, "UPKEEP_SECONDS", 0.005)


@pytest.mark.parametrize("namespaces", [[], ["team", "other"]])
def test_no_job_is_reconciled_before_its_pods_are_listed(namespaces):
    async def scenario():
        api = ScriptedApi([stored_pod(0)], [job_resource()])
        api.slow = {"pods"}
        async with supervising(api, namespaces):
            await asyncio.sleep(0.05)
            assert api.listed and not api.statuses
            api.slow = set()
            await until(lambda: api.statuses)
        assert workers_in(api.statuses[0]) == ["fashion-0"]
        assert not namespaces or all("/namespaces/" in path for path in api.listed)

    asyncio.run(scenario())


@pytest.mark.parametrize(("created_at", "left"), [(19, 0), (21, 1)])
def test_a_listing_drops_a_pod_that_no_watch_told_of_unless_the_pod_is_newer(created_at, left):
    async def scenario():
        api = ScriptedApi([], [job_resource()])
        api.created_at = created_at
        async with supervising(api) as supervisor:
            await until(lambda: cached_workers(supervisor))
            api.version = 20
            await api.relisted(PODS)
            assert len(cached_workers(supervisor)) == left

    asyncio.run(scenario())


@pytest.mark.parametrize("told", [True, False], ids=["by an event", "while no watch was open"])
def test_nothing_is_kept_of_a_deleted_job(told):
    async def scenario():
        api = ScriptedApi([stored_pod(0)], [job_resource()])
        async with supervising(api) as supervisor:
            await until(lambda: api.statuses)
            api.version = 20
            api.slow = set(api.items) if told else set()
            for kind in (JOBS, PODS):
                gone = api.items[kind.plural].pop()
                if told:
                    api.caches.see(kind, {"type": "DELETED", "object": gone})
                else:
                    await api.relisted(kind)
                await until(lambda: not supervisor._loops)
            await until(lambda: not supervisor._index.caches)

    asyncio.run(scenario())


def test_a_pod_of_another_namespace_is_no_worker():
    async def scenario():
        api = ScriptedApi([stored_pod(0, metadata={"namespace": "other"})], [job_resource()])
        async with supervising(api):
            await until(lambda: api.statuses)
        assert workers_in(api.statuses[0]) == []

    asyncio.run(scenario())


def test_a_slow_start_is_reported_although_no_event_tells_of_it(monkeypatch):
    async def scenario():
        api = ScriptedApi([stored_pod(0, startTime=datetime.now(UTC).isoformat())], [job_resource()])
        async with supervising(api):
            await until(lambda: api.statuses)
            assert "SlowStart" not in str(api.statuses)
            monkeypatch.setattr(pod_status, "SLOW_START", timedelta(0))
            await until(lambda: "SlowStart" in str(api.statuses))

    asyncio.run(scenario())


def test_a_reconcile_that_hangs_or_a_listing_that_crashed_fails_the_health_check(monkeypatch):
    async def scenario():
        api = ScriptedApi([], [job_resource()])
        async with supervising(api) as supervisor:
            await until(lambda: api.statuses)
            assert supervisor.fault() is None
            monkeypatch.setattr(module, "STUCK_SECONDS", -1)
            assert "has hung" in supervisor.fault()
            api.items["pods"].append({"metadata": {"namespace": "team"}})
            await until(lambda: "has stopped" in supervisor.fault())

    asyncio.run(scenario())


@pytest.mark.parametrize("reason", ["Evicted", "NodeShutdown"])
def test_a_node_that_rejects_every_pod_is_named_and_shunned_and_gets_no_flood(reason):
    class Rejecting(ScriptedApi):
        async def request(self, method, path, body, *args, **query):
            if method != "POST" or not path.endswith("/pods"):
                return await super().request(method, path, body, *args, **query)
            created.append(body)
            pod = stored_pod(int(body["metadata"]["name"].rpartition("-")[2]), phase="Failed", reason=reason)
            pod["spec"]["nodeName"] = "full"
            return pod

    async def scenario():
        api = Rejecting([], [job_resource()])
        async with supervising(api):
            await until(lambda: len(created) == 2)
        assert reason in str(api.statuses) and "notBefore" in str(api.statuses)
        assert api.statuses[-1]["failures"] == 0

    created = []
    asyncio.run(scenario())
    assert len(created) == 2 and "full" in str(created[1]["spec"]["affinity"])
