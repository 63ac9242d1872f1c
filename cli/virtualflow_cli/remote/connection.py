"""The API server and namespace that kubectl would use, reached by blocking calls whose errors are for a person.

The requests themselves go through the operator's client.
"""

import contextlib
import copy
import io
import json
import math
import os
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

import yaml
from kubernetes.config import ConfigException

from virtualflow_cli.errors import ClusterError
from virtualflow_cli.remote import event_loop
from virtualflow_cli.remote.pod_process import FRAME_BYTES, PodProcess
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

POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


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
        self._owner: ApiServer | None = None
        """This keeps alive the connection whose clients these are, since they are closed when that one goes."""
        weakref.finalize(self, _close, self._clients)

    def in_namespace(self, namespace: str) -> "ApiServer":
        """Returns a connection to another namespace, which shares this one's clients."""
        other = copy.copy(self)
        other.namespace, other._owner = namespace, self
        return other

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
        with self.start(pod, container, command) as process:
            process.send(stdin)
            while piece := process.read(FRAME_BYTES):
                yield piece, b""
            yield b"", process.errors

    def start(self, pod: str, container: str, command: list[str], patience: float = math.inf) -> PodProcess:
        """Starts a command in a container. Reading from it gives up after a silence of `patience` seconds."""
        streams = [(name, "true") for name in ("stdin", "stdout", "stderr")]
        query = urlencode([("container", container), *streams, *(("command", word) for word in command)])
        url = f"ws{self.configuration.host.removeprefix('http')}{self.path(PODS, pod)}/exec?{query}"
        bearer = event_loop.wait_for(self.configuration.auth_settings()).get("BearerToken")
        return PodProcess(pod, self.configuration, url, {"authorization": bearer["value"]} if bearer else {}, patience)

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
