import asyncio
import time

import pytest
from aiohttp import web

from testbed.ports import own_address
from virtualflow_api import tls
from virtualflow_api.messages import MAX_MESSAGE_BYTES, Port, Report
from virtualflow_operator.control import agents
from virtualflow_operator.control.agent_client import HttpAgentClient
from virtualflow_operator.control.agents import AgentLink
from virtualflow_operator.control.credentials import job_key
from virtualflow_operator.control.poll_budget import PollBudget
from virtualflow_operator.reconcile.view import Contact


def first_contact(folder, answer):
    """Returns what the operator makes of an agent's answer, and the paths that it asked for."""
    asked = []

    async def handle(request):
        asked.append(request.path)
        return answer

    async def poll():
        runner = web.ServerRunner(web.Server(handle))
        await runner.setup()
        if answer is not None:
            await web.UnixSite(runner, f"{folder}/{Port.AGENT}").start()
        changed = asyncio.Event()
        link = AgentLink(3, HttpAgentClient(str(folder)), 1, PollBudget(), lambda urgent: changed.set())
        await changed.wait()
        await link.close()
        await runner.cleanup()
        return link.contact

    return asyncio.run(poll()), asked


def test_a_report_is_taken_even_with_fields_from_a_later_release(tmp_path_factory):
    contact, _ = first_contact(tmp_path_factory.mktemp("a"), web.json_response({"id": 3, "novelty": 1}))

    assert contact.report == Report(id=3)


def test_another_protocol_is_told_from_silence_whatever_else_its_report_has(tmp_path_factory):
    answer = web.json_response({"protocol": 99, "id": 3, "state": "Dreaming", "progress": [1]})

    assert first_contact(tmp_path_factory.mktemp("a"), answer)[0] == Contact(other_protocol=99)


@pytest.mark.parametrize(
    "answer",
    [
        web.Response(text="not JSON"),
        web.json_response({"id": 4}),
        web.json_response({"id": 4, "protocol": 99}),
        web.json_response({"id": 3, "padding": "x" * MAX_MESSAGE_BYTES}),
        web.json_response({"id": 3, "progress": {"metrics": {"loss": float("nan")}}}),
        web.json_response({"id": 3, "progress": {"metrics": {str(n): 1 for n in range(1000)}}}),
        web.json_response({"id": 3, "progress": {"step": 10**30}}),
        web.json_response({"id": 3, "warnings": [{"reason": "two words", "message": ""}]}),
        web.Response(status=307, headers={"Location": "/elsewhere"}),
    ],
)
def test_a_bad_answer_counts_as_silence(tmp_path_factory, answer):
    contact, asked = first_contact(tmp_path_factory.mktemp("a"), answer)

    assert (contact.report, contact.refused, set(asked)) == (None, False, {"/v1/report"})
    assert contact.silent_seconds > 0


def test_a_closed_port_is_told_from_silence(tmp_path_factory):
    assert first_contact(tmp_path_factory.mktemp("a"), None)[0].refused


def test_keys_differ_by_job_and_operator():
    keys = [job_key(key, uid) for key in (b"one", b"two") for uid in ("a", "b")]

    assert len(set(keys)) == 4 and job_key(b"one", "a") == keys[0]


@pytest.mark.parametrize(
    ("open_ports", "isolated"), [({Port.PEER_RPC}, True), ({Port.PEER_RPC, Port.ENGINE}, False), (set(), False)]
)
def test_a_worker_is_isolated_only_if_the_operator_reaches_its_rpc_server_and_not_its_engine(open_ports, isolated):
    async def check():
        address, told = own_address(), asyncio.Event()
        servers = [await asyncio.start_server(lambda _, w: w.write(b"\xff"), address, port) for port in open_ports]
        link = AgentLink(3, HttpAgentClient(address, tls.client_context("key")), 1, PollBudget(), lambda _: told.set())
        link.check_isolation()
        while link.isolated is None:
            await told.wait()
            told.clear()
        await link.close()
        for server in servers:
            server.close()
        return link.isolated

    assert asyncio.run(check()) == isolated


def stalled_contact(folder, answer):
    """The first contact of an operator whose every turn of the event loop takes longer than its whole timeout."""

    async def poll():
        runner = web.ServerRunner(web.Server(answer), shutdown_timeout=0.01)
        await runner.setup()
        await web.UnixSite(runner, folder / str(Port.AGENT)).start()
        told = []
        link = AgentLink(3, HttpAgentClient(str(folder)), 1, PollBudget(), told.append)
        for _ in range(100):
            time.sleep(2 * agents.TIMEOUT_SECONDS)
            await asyncio.sleep(0)
            if told:
                break
        await link.close()
        await runner.cleanup()
        return link.contact

    return asyncio.run(poll())


def test_an_overloaded_operator_tells_a_worker_that_answers_from_one_that_does_not(tmp_path_factory, monkeypatch):
    async def answer(request):
        return web.json_response({"id": 3})

    async def hang(request):
        await asyncio.Event().wait()

    monkeypatch.setattr(agents, "TIMEOUT_SECONDS", 0.005)
    assert stalled_contact(tmp_path_factory.mktemp("a"), answer) == Contact(Report(id=3))
    assert stalled_contact(tmp_path_factory.mktemp("a"), hang).silent_seconds > 0
