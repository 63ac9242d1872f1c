import http.client
import ssl
import threading

import pytest

from virtualflow.core.host.agent import Agent
from virtualflow.core.host.clock import Clock
from virtualflow.core.host.reporter import Reporter
from virtualflow_api import tls
from virtualflow_api.messages import (
    DESIRED_STATE_PATH,
    MAX_MESSAGE_BYTES,
    PROTOCOL,
    REPORT_PATH,
    DesiredState,
    Membership,
    Peer,
    Report,
)


class Backend(Reporter):
    desired = None

    def accept(self, desired):
        self.desired = desired


@pytest.fixture
def agent():
    agent = Agent("127.0.0.1", 0, "secret", Backend(7, Clock()))
    yield agent
    agent.shutdown()
    agent.server_close()


def ask(agent, method, path, body=None, context=None, **headers):
    context = context or tls.client_context("secret")
    connection = http.client.HTTPSConnection(*agent.server_address, timeout=60, context=context)
    connection.request(method, path, body, headers)
    response = connection.getresponse()
    return response.status, response.read()


def desired(number, *members, **fields):
    membership = Membership(number=number, members=[Peer(id=member, address="a") for member in members])
    return DesiredState(membership=membership, **fields).to_json()


@pytest.mark.parametrize("key", [None, "another job's"])
def test_without_the_jobs_key_nothing_is_told_or_changed(agent, key):
    context = tls.client_context(key) if key else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # So that it is the agent that refuses.
    for request in (("GET", REPORT_PATH), ("PUT", DESIRED_STATE_PATH, desired(1, 7))):
        with pytest.raises((ssl.SSLError, ConnectionError)):
            ask(agent, *request, context=context)
    assert agent.backend.desired is None


def test_the_operator_does_not_talk_to_another_jobs_agent(agent):
    with pytest.raises(ssl.SSLCertVerificationError):
        ask(agent, "GET", REPORT_PATH, context=tls.client_context("another job's"))


def test_a_desired_state_is_passed_on(agent):
    assert ask(agent, "PUT", DESIRED_STATE_PATH, desired(3, 7, 8))[0] == 200
    assert agent.backend.desired.membership.member_ids == [7, 8]


def test_bad_requests_are_refused_unread(agent):
    assert ask(agent, "PUT", DESIRED_STATE_PATH, **{"Content-Length": str(MAX_MESSAGE_BYTES + 1)})[0] == 413
    assert ask(agent, "PUT", DESIRED_STATE_PATH, **{"Content-Length": "-1"})[0] == 411
    assert ask(agent, "PUT", DESIRED_STATE_PATH, "[]")[0] == 400
    assert ask(agent, "PUT", DESIRED_STATE_PATH, desired(1, 7, protocol=PROTOCOL + 1))[0] == 400
    assert ask(agent, "GET", f"{REPORT_PATH}?wait=long")[0] == 400
    assert ask(agent, "GET", "/other")[0] == 404
    assert agent.backend.desired is None


def test_a_poll_waits_for_a_change(agent):
    revision = agent.backend.report().revision
    threading.Timer(0.2, agent.backend.update, kwargs={"leaving": True}).start()

    _, body = ask(agent, "GET", f"{REPORT_PATH}?after={revision}&wait=30")

    assert Report.model_validate_json(body).leaving
