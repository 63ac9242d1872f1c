"""The command's blocking connection, against an HTTP server that stands in for the API server."""

import asyncio
import json
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from virtualflow_cli.remote import event_loop
from virtualflow_cli.remote.connection import ApiServer, ClusterError

LONG_LINE = b"x" * 5_000_000 + b"\n"


@pytest.fixture
def served(tmp_path):
    """Yields a connection, its kubeconfig, and an event that is set when a client leaves an endless log."""
    left = threading.Event()

    async def answer(request):
        assert request.headers["Authorization"] == "Bearer token"
        if request.path.endswith("/exec"):
            await (socket := web.WebSocketResponse(protocols=["v4.channel.k8s.io"])).prepare(request)
            await socket.send_bytes(b"\x01" + " ".join(request.query.getall("command")).encode())
            await socket.send_bytes(b"\x02said")
            await socket.close()
            return socket
        if request.path.endswith("/log"):
            await (response := web.StreamResponse()).prepare(request)
            try:
                for piece in (b"one\rstill one\ntw", b"o\n", LONG_LINE, b"unfinished"):
                    await response.write(piece)
                await asyncio.sleep(600 if "follow" in request.query else 0)
            finally:
                left.set()
            return response
        body = {"message": "the cause", "type": request.content_type, "sent": await request.text()}
        return web.json_response(body, status=int(request.query.get("code", 200)), headers={"Retry-After": "0"})

    async def start():
        await (server := RawTestServer(answer)).start_server()
        return server

    server, kubeconfig = event_loop.wait_for(start()), tmp_path / "kubeconfig"
    found = {
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "clusters": [{"name": "test", "cluster": {"server": f"http://127.0.0.1:{server.port}"}}],
        "users": [{"name": "test", "user": {"token": "token"}}],
    }
    kubeconfig.write_text(json.dumps(found))
    yield SimpleNamespace(connection=ApiServer(None, None, kubeconfig), kubeconfig=kubeconfig, left=left)
    event_loop.wait_for(server.close())


def test_a_request_works_where_an_event_loop_is_running_as_in_a_notebook(served):
    async def cell():
        return served.connection.request("PATCH", "/thing", {"a": 1, "removed": None})

    answer = asyncio.run(cell())
    assert (answer["type"], json.loads(answer["sent"])) == ("application/merge-patch+json", {"a": 1, "removed": None})


@pytest.mark.parametrize(
    ("code", "said", "may_pass"),
    [(401, "Log in again", False), (404, "namespace default", False), (429, "^the cause$", True), (503, "cause", True)],
)
def test_a_refusal_has_its_code_and_cause(served, code, said, may_pass):
    for call in (
        lambda **q: served.connection.request("GET", "/x", **q),
        lambda **q: [*served.connection.lines("/x", **q)],
    ):
        with pytest.raises(ClusterError, match=said) as raised:
            call(code=str(code))
        assert (raised.value.code, raised.value.may_pass) == (code, may_pass)


def test_a_log_comes_in_whole_lines_of_any_length(served):
    assert list(served.connection.lines("/log")) == [b"one\rstill one\n", b"two\n", LONG_LINE, b"unfinished"]


def test_a_followed_log_is_closed_when_its_reader_leaves(served):
    assert next(served.connection.lines("/log", follow="true")) == b"one\rstill one\n"
    assert served.left.wait(30)


def test_a_command_in_a_pod_gives_its_output_and_its_errors(served):
    pieces = list(served.connection.execute("pod", "trainer", ["echo", "a&b"]))
    assert [b"".join(part or b"" for part in parts) for parts in zip(*pieces, strict=True)] == [b"echo a&b", b"said"]


def test_a_program_ends_quietly_with_a_log_open_and_its_forked_child_can_make_requests(served):
    program = """
import os, sys
from virtualflow_cli.remote.connection import ApiServer
connection = ApiServer(None, None, sys.argv[1])
next(log := connection.lines("/log", follow="true"))
if not os.fork():
    os._exit("sent" not in connection.request("GET", "/thing"))
sys.exit(os.wait()[1] != 0)
"""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", program, served.kubeconfig]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
