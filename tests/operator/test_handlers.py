"""kopf, run as the operator runs it, against a server that has discovery and no objects."""

import asyncio
import json

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer, unused_port

from virtualflow_operator import __main__ as entry
from virtualflow_operator.kube.client import load_configuration
from virtualflow_operator.kube.settings import OperatorSettings
from virtualflow_operator.replica import Replica


async def answer(request):
    return web.json_response({"versions": [], "groups": [], "items": [], "metadata": {"resourceVersion": "1"}})


@pytest.mark.parametrize(("fault", "status"), [(None, 200), ("a reconcile has hung", 500)])
def test_the_health_check_fails_with_a_fault(tmp_path, monkeypatch, caplog, fault, status):
    monkeypatch.setattr(entry, "HEALTH_PORT", port := unused_port())
    monkeypatch.setattr(Replica, "fault", lambda self: fault)

    async def probe():
        while True:
            try:
                async with aiohttp.request("GET", f"http://127.0.0.1:{port}/healthz") as response:
                    return response.status
            except aiohttp.ClientConnectorError:
                await asyncio.sleep(0.01)

    async def scenario():
        async with RawTestServer(answer) as server, asyncio.timeout(60):
            kubeconfig = {
                "current-context": "test",
                "contexts": [{"name": "test", "context": {"cluster": "test"}}],
                "clusters": [{"name": "test", "cluster": {"server": f"http://127.0.0.1:{server.port}"}}],
            }
            (tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))
            replica = Replica(load_configuration(str(tmp_path / "kubeconfig")), b"key", ["team"], OperatorSettings())
            serving = asyncio.create_task(entry.serve(replica, "127.0.0.1"))
            answered = await probe()
            replica.stop_flag.set()
            await serving
            return answered

    assert asyncio.run(scenario()) == status
    assert not fault or fault in caplog.text
