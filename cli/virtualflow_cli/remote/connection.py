"""The API server and namespace that kubectl would use, with errors for a person."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

import urllib3
import yaml
from kubernetes import client, config
from kubernetes.stream.ws_client import WSClient
from websocket import WebSocketException

from virtualflow_cli.errors import UserError
from virtualflow_operator.kube.client import JOBS, PODS, Object, Rejected, Resource

POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
TIMEOUT = (10.0, 60.0)


class ClusterError(UserError):
    """A request that was refused, or a cluster that cannot be reached. Its message says why."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code
        """The HTTP status, if there was an answer."""

    @property
    def may_pass(self) -> bool:
        return self.code is None or self.code == 429 or self.code >= 500


class ApiServer:
    def __init__(self, namespace: str | None, context: str | None, kubeconfig: str | os.PathLike[str] | None) -> None:
        self.configuration = client.Configuration()
        self.configuration.retries = 0
        self.configuration.connection_pool_maxsize = 64
        own = _load(self.configuration, context, os.fspath(kubeconfig) if kubeconfig else None)
        self.namespace = namespace or own
        self._api = client.ApiClient(self.configuration)

    def path(self, kind: Resource, name: str = "") -> str:
        return kind.path(quote(self.namespace, safe=""), quote(name, safe=""))

    def request(self, method: str, path: str, body: object = None, **query: str) -> Object:
        with self.stream(method, path, body, **query) as response:
            data = response.data
        try:
            return dict(json.loads(data))
        except ValueError:
            raise ClusterError(f"{self.configuration.host} did not answer as an API server does.", 0) from None

    @contextlib.contextmanager
    def stream(self, method: str, path: str, body: object = None, **query: str) -> Iterator[Any]:
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Accept": "application/json, */*", "Content-Type": content_type}
        try:
            request = self._api.param_serialize(
                method,
                path,
                query_params=list(query.items()),
                header_params=headers,
                body=body,
                auth_settings=["BearerToken"],
            )
            response = self._api.call_api(*request, _request_timeout=TIMEOUT).response
            with contextlib.closing(response):
                if response.status >= 300:
                    raise self._refusal(path, response.status, response.data)
                yield response
        except (urllib3.exceptions.HTTPError, client.ApiException) as error:
            cause = getattr(error, "reason", None) or error
            raise ClusterError(f"The cluster at {self.configuration.host} cannot be reached: {cause}") from None

    def execute(self, pod: str, container: str, command: list[str]) -> Iterator[tuple[bytes, bytes]]:
        """Yields pieces of the command's output and of its errors."""
        query = [("container", container), ("stdout", "true"), ("stderr", "true"), *(("command", w) for w in command)]
        path = f"{self.path(PODS, pod)}/exec"
        _, url, headers, *_ = self._api.param_serialize("GET", path, header_params={}, auth_settings=["BearerToken"])
        url = f"ws{url.removeprefix('http')}?{urlencode(query)}"
        headers = {name.lower(): value for name, value in headers.items()}
        try:
            with contextlib.closing(WSClient(self.configuration, url, headers, capture_all=False, binary=True)) as line:
                while any(pieces := (line.read_stdout(timeout=1), line.read_stderr(timeout=0))) or line.is_open():
                    yield pieces
        except (WebSocketException, OSError) as error:
            cure = " It needs the right to pods/exec." if getattr(error, "status_code", None) == 403 else ""
            raise ClusterError(
                f"A command in the pod {pod} was refused or cut off: {str(error)[:200]}.{cure}"
            ) from None

    def _refusal(self, path: str, code: int, body: bytes) -> ClusterError:
        refused = Rejected(code, body)
        if code == 404 and path.startswith(JOBS.root) and not refused.reason:
            return ClusterError("This cluster does not know VirtualFlowJobs. Install the chart first.", code)
        if code == 401:
            return ClusterError(f"{self.configuration.host} does not accept your credentials. Log in again.", code)
        return ClusterError(f"{refused} (namespace {self.namespace})" if code == 404 else str(refused), code)


def _load(configuration: Any, context: str | None, kubeconfig: str | None) -> str:
    """Returns the context's namespace."""
    listed = (os.environ.get("KUBECONFIG") or "~/.kube/config").split(os.pathsep)
    paths = [Path(path).expanduser() for path in ([kubeconfig] if kubeconfig else listed) if path]
    try:
        # Of several files, kubectl takes the first that names a current context, and the library the last.
        files = {path: found for path in paths if path.exists() and (found := yaml.safe_load(path.read_bytes()))}
        if not files and not (kubeconfig or context) and "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(client_configuration=configuration)
            return POD_NAMESPACE.read_text().strip()
        if not files:
            raise ClusterError(f"There is no kubeconfig at {' or '.join(map(str, paths))}. Set KUBECONFIG.", 0)
        context = context or next(filter(None, (file.get("current-context") for file in files.values())), None)
        contexts = [entry for file in files.values() for entry in file.get("contexts") or []]
        if not (chosen := next((entry for entry in contexts if entry["name"] == context), None)):
            fact = f"has no context {context}" if context else "has no current context"
            names = ", ".join(entry["name"] for entry in contexts) or "none"
            raise ClusterError(f"The kubeconfig {fact}. Give --context. It has: {names}.", 0)
        config.load_kube_config(os.pathsep.join(map(str, files)), context, configuration)
        return str(chosen["context"].get("namespace") or "default")
    except (config.ConfigException, yaml.YAMLError, AttributeError, KeyError, TypeError) as error:
        raise ClusterError(f"The kubeconfig at {' or '.join(map(str, paths))} cannot be used: {error}", 0) from None
