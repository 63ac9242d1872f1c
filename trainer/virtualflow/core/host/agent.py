"""The agent is the worker's HTTP server, through which the operator sets the desired state and polls for reports.

Over TCP it requires mutual TLS, so it answers only those who hold the job's key. It is built on `http.server`, because
a poll blocks in the worker's own code, and must do so on a daemon thread that cannot delay the worker's exit.
"""

import socket
import socketserver
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, Protocol
from urllib.parse import parse_qs, urlsplit

from pydantic import ValidationError

from virtualflow_api import tls
from virtualflow_api.messages import DESIRED_STATE_PATH, MAX_MESSAGE_BYTES, PROTOCOL, REPORT_PATH, DesiredState, Report

MAX_CONNECTIONS = 64
MAX_WAIT_SECONDS = 30
STRANGER_SECONDS = 2
"""The time that a caller has to prove that it holds the job's key."""
IDLE_SECONDS = 120


class AgentBackend(Protocol):
    """The worker, as the agent sees it. Each connection calls it from a thread of its own."""

    def accept(self, desired: DesiredState) -> None:
        """Takes the operator's newest desired state."""

    def report(self, after: int, seconds: float) -> Report:
        """Returns the report once its revision is above `after`, or when `seconds` have passed."""


class Agent(socketserver.ThreadingTCPServer):
    """Serves from the moment it is made. `listen` is an IP address, `*` for all, or a folder for Unix sockets."""

    daemon_threads = True
    allow_reuse_address = True
    request_queue_size = MAX_CONNECTIONS

    def __init__(self, listen: str, port: int, key: str, backend: AgentBackend) -> None:
        self._tls = None if listen.startswith("/") else tls.server_context(key)
        self.backend = backend
        self._slots = threading.BoundedSemaphore(MAX_CONNECTIONS)
        address: Any
        if listen.startswith("/"):
            self.address_family, address = socket.AF_UNIX, f"{listen}/{port}"
        else:
            six = ":" in listen or (listen == "*" and socket.has_dualstack_ipv6())
            self.address_family, address = socket.AF_INET6 if six else socket.AF_INET, (listen.strip("*"), port)
        super().__init__(address, _Handler)
        threading.Thread(target=self.serve_forever, name="virtualflow-agent", daemon=True).start()

    def server_bind(self) -> None:
        if self.address_family == socket.AF_INET6:
            self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        super().server_bind()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._slots.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            request.settimeout(STRANGER_SECONDS)
            if self._tls:
                request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # TLS writes in several pieces.
            with self._tls.wrap_socket(request, server_side=True) if self._tls else request as connection:
                super().finish_request(connection, client_address)
        except OSError:
            pass  # The caller hung up, or lacks the key.
        finally:
            self._slots.release()


class _Handler(BaseHTTPRequestHandler):
    server: Agent
    protocol_version = "HTTP/1.1"
    timeout = IDLE_SECONDS
    wbufsize = -1  # Buffering makes each answer one write.

    def do_GET(self) -> None:
        if not self._admit(REPORT_PATH):
            return
        query = parse_qs(urlsplit(self.path).query)
        try:
            after, seconds = int(query.get("after", ["0"])[0]), float(query.get("wait", ["0"])[0])
        except ValueError:
            return self.send_error(HTTPStatus.BAD_REQUEST, "after and wait must be numbers")
        self._answer(self.server.backend.report(after, min(MAX_WAIT_SECONDS, seconds)).to_json())

    def do_PUT(self) -> None:
        if not self._admit(DESIRED_STATE_PATH):
            return
        length = self.headers.get("Content-Length", "")
        if not length.isdecimal():
            return self.send_error(HTTPStatus.LENGTH_REQUIRED)
        if len(length) > 9 or int(length) > MAX_MESSAGE_BYTES:
            return self.send_error(HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
        try:
            desired = DesiredState.model_validate_json(self.rfile.read(int(length)))
        except ValidationError:
            return self.send_error(HTTPStatus.BAD_REQUEST, "the body is not a desired state")
        if desired.protocol != PROTOCOL:
            return self.send_error(HTTPStatus.BAD_REQUEST, f"this worker speaks protocol {PROTOCOL}")
        self.server.backend.accept(desired)
        self._answer("{}")

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def _admit(self, path: str) -> bool:
        if urlsplit(self.path).path != path:
            self.send_error(HTTPStatus.NOT_FOUND)
            return False
        return True

    def _answer(self, text: str) -> None:
        body = text.encode()
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
