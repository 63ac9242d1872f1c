"""The API server and namespace that kubectl would use, reached by blocking calls whose errors are for a person.

The requests themselves go through the operator's client.
"""

import contextlib
import io
import json
import os
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

import yaml
from kubernetes.config import ConfigException
from kubernetes.stream.ws_client import create_websocket
from websocket import ABNF, WebSocket, WebSocketException, WebSocketTimeoutException

from virtualflow_cli.errors import UserError
from virtualflow_cli.remote import event_loop
from virtualflow_operator.kube.client import (
    JOBS,
    PODS,
    Client,
    Object,
    Rejected,
    Resource,
    Unavailable,
    load_configuration,
)

FRAME_BYTES = 1 << 18
STDIN, STDOUT, STDERR = b"\0", b"\1", b"\2"
"""Each frame to or from a command begins with its channel."""
PING_SECONDS = 20
POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class ClusterError(UserError):
    """A request that was refused, or a cluster that cannot be reached. Its message says why."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code
        """This is the HTTP status. It is None if the cluster gave no answer, and 0 if no request was at fault."""

    @property
    def may_pass(self) -> bool:
        return self.code is None or self.code == 429 or self.code >= 500


class ApiServer:
    """A connection to one namespace of a cluster. Each call raises `ClusterError` if it fails."""

    def __init__(self, namespace: str | None, context: str | None, kubeconfig: str | os.PathLike[str] | None) -> None:
        self.configuration, own = _load(context, os.fspath(kubeconfig) if kubeconfig else None)
        self.configuration.no_proxy = (
            None  # `create_websocket` reads this, and the asynchronous configuration lacks it.
        )
        self.namespace = namespace or own
        self._clients: dict[int, Client] = {}
        """The client of each process, since a forked child cannot use its parent's connections."""
        weakref.finalize(self, _close, self._clients)

    def path(self, kind: Resource, name: str = "") -> str:
        return kind.path(quote(self.namespace, safe=""), quote(name, safe=""))

    def request(self, method: str, path: str, body: object = None, **query: str) -> Object:
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        with self._explaining(path):
            data = event_loop.wait_for(self._client().request_bytes(method, path, body, content_type, **query))
        try:
            return dict(json.loads(data))
        except ValueError:
            raise ClusterError(f"{self.configuration.host} did not answer as an API server does.", 0) from None

    def lines(self, path: str, **query: str) -> Iterator[bytes]:
        """Yields the lines of a GET as they arrive, each with its line feed."""
        rest = b""
        with self._explaining(path):
            for piece in event_loop.iterate(self._client().stream(path, **query)):
                whole, end, rest = (rest + piece).rpartition(b"\n")
                yield from io.BytesIO(whole + end)
        if rest:
            yield rest

    def execute(
        self, pod: str, container: str, command: list[str], stdin: bytes = b""
    ) -> Iterator[tuple[bytes, bytes]]:
        """Runs a command in a container, and yields pieces of its output and of its errors.

        The command must know how much of `stdin` to read, because it sees no end of it.
        """
        query = [("container", container), ("stdout", "true"), ("stderr", "true"), *(("command", w) for w in command)]
        query += [("stdin", "true")] if stdin else []
        url = f"ws{self.configuration.host.removeprefix('http')}{self.path(PODS, pod)}/exec?{urlencode(query)}"
        bearer = event_loop.wait_for(self.configuration.auth_settings()).get("BearerToken")
        headers = {"authorization": bearer["value"]} if bearer else {}
        try:
            # The library's `WSClient` joins all frames that are waiting, which takes minutes for 100 MB.
            with contextlib.closing(create_websocket(self.configuration, url, headers)) as line:
                with contextlib.suppress(WebSocketException, OSError):  # A command that ended early says why below.
                    for start in range(0, len(stdin), FRAME_BYTES):
                        line.send_binary(STDIN + stdin[start : start + FRAME_BYTES])
                for frame in _frames(line):
                    yield frame[1:] * frame.startswith(STDOUT), frame[1:] * frame.startswith(STDERR)
        except (WebSocketException, OSError) as error:
            cure = " It needs the right to pods/exec." if getattr(error, "status_code", None) == 403 else ""
            raise ClusterError(
                f"A command in the pod {pod} was refused or cut off: {str(error)[:200]}.{cure}"
            ) from None

    def _client(self) -> Client:
        if os.getpid() not in self._clients:
            self._clients.setdefault(os.getpid(), Client(self.configuration))
        return self._clients[os.getpid()]

    @contextlib.contextmanager
    def _explaining(self, path: str) -> Iterator[None]:
        try:
            yield
        except Rejected as error:
            raise self._refusal(path, error) from None
        except (Unavailable, OSError) as error:  # An OSError comes from a certificate that cannot be loaded.
            if answer := getattr(error, "answer", None):
                raise self._refusal(path, answer) from None
            raise ClusterError(f"The cluster at {self.configuration.host} cannot be reached: {error}") from None

    def _refusal(self, path: str, refused: Rejected) -> ClusterError:
        code = refused.code
        if code == 404 and path.startswith(JOBS.root) and not refused.reason:
            return ClusterError("This cluster does not know VirtualFlowJobs. Install the chart first.", code)
        if code == 401:
            return ClusterError(f"{self.configuration.host} does not accept your credentials. Log in again.", code)
        return ClusterError(f"{refused} (namespace {self.namespace})" if code == 404 else str(refused), code)


def _frames(line: WebSocket) -> Iterator[bytes]:
    """Yields frames until the other end closes. It pings in a silence, which a load balancer would take for the end."""
    line.settimeout(PING_SECONDS)
    while True:
        try:
            kind, data = line.recv_data()
        except WebSocketTimeoutException:
            line.ping()
            continue
        if kind == ABNF.OPCODE_CLOSE:
            return
        yield data


def _close(clients: dict[int, Client]) -> None:
    if client := clients.get(os.getpid()):
        event_loop.clean_up(client.aclose())


def _load(context: str | None, kubeconfig: str | None) -> tuple[Any, str]:
    """Returns the configuration of the context that kubectl would choose, and that context's namespace."""
    listed = (os.environ.get("KUBECONFIG") or "~/.kube/config").split(os.pathsep)
    paths = [Path(path).expanduser() for path in ([kubeconfig] if kubeconfig else listed) if path]
    try:
        # Of several files, kubectl takes the first that names a current context, and the library the last.
        files = {path: found for path in paths if path.exists() and (found := yaml.safe_load(path.read_bytes()))}
        if not files and not (kubeconfig or context) and "KUBERNETES_SERVICE_HOST" in os.environ:
            return load_configuration(None), POD_NAMESPACE.read_text().strip()
        if not files:
            raise ClusterError(f"There is no kubeconfig at {' or '.join(map(str, paths))}. Set KUBECONFIG.", 0)
        context = context or next(filter(None, (file.get("current-context") for file in files.values())), None)
        contexts = [entry for file in files.values() for entry in file.get("contexts") or []]
        if not (chosen := next((entry for entry in contexts if entry["name"] == context), None)):
            fact = f"has no context {context}" if context else "has no current context"
            names = ", ".join(entry["name"] for entry in contexts) or "none"
            raise ClusterError(f"The kubeconfig {fact}. Give --context. It has: {names}.", 0)
        configuration = load_configuration(os.pathsep.join(map(str, files)), context)
        return configuration, str(chosen["context"].get("namespace") or "default")
    except (ConfigException, yaml.YAMLError, AttributeError, KeyError, TypeError) as error:
        raise ClusterError(f"The kubeconfig at {' or '.join(map(str, paths))} cannot be used: {error}", 0) from None
