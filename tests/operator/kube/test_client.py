"""The client, against an HTTP server that answers as each test tells it to."""

import asyncio
import contextlib
import json
import sys

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from virtualflow_operator.kube import client as module
from virtualflow_operator.kube.client import Client, Rejected, Unavailable, load_configuration


@pytest.fixture
def talk(tmp_path):
    def talk(answer, use, user=None):
        async def scenario():
            async with RawTestServer(answer) as server:
                kubeconfig = {
                    "current-context": "test",
                    "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
                    "clusters": [{"name": "test", "cluster": {"server": f"http://127.0.0.1:{server.port}"}}],
                    "users": [{"name": "test", "user": user or {"token": "token"}}],
                }
                (tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))
                async with contextlib.aclosing(Client(load_configuration(str(tmp_path / "kubeconfig")))) as client:
                    return await asyncio.wait_for(use(client), 20)

        return asyncio.run(scenario())

    return talk


async def get(client):
    return await client.request("GET", "/things")


async def streaming(request, data):
    response = web.StreamResponse()
    await response.prepare(request)
    await response.write(data)
    return response


@pytest.mark.parametrize(
    ("code", "kind"), [(401, Unavailable), (429, Unavailable), (503, Unavailable), (403, Rejected)]
)
def test_a_failure_says_whether_trying_again_may_help(talk, code, kind):
    async def answer(request):
        return web.json_response({"message": "the cause"}, status=code, headers={"Retry-After": "0"})

    with pytest.raises(kind, match="the cause"):
        talk(answer, get)


@pytest.mark.parametrize("fault", ["cut off", "half an object", "silence"])
def test_a_broken_answer_is_an_outage(talk, monkeypatch, fault):
    monkeypatch.setattr(module, "REQUEST_TIMEOUT", aiohttp.ClientTimeout(sock_read=0.2))

    async def answer(request):
        response = await streaming(request, b'{"kind": ' if fault == "half an object" else b"{}")
        if fault == "cut off":
            request.transport.abort()
        if fault == "silence":
            await asyncio.Event().wait()
        return response

    with pytest.raises(Unavailable, match="GET /things"):
        talk(answer, get)


def test_a_credential_plugin_is_asked_again_when_its_token_has_expired(talk):
    plugin = """
import json, secrets
status = {"token": secrets.token_hex(), "expirationTimestamp": "2020-01-01T00:00:00Z"}
print(json.dumps({"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": status}))
"""
    user = {
        "exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": sys.executable, "args": ["-c", plugin]}
    }

    async def answer(request):
        return web.json_response(request.headers["Authorization"])

    async def use(client):
        return await get(client), await get(client)

    first, second = talk(answer, use, user)
    assert first.startswith("Bearer ") and first != second
