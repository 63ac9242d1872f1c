"""Requests to the API server, through the official asynchronous client. The operator and the command both use it.

Objects are plain dicts, because the typed API classes would drop a template's misspelt fields, and take longer to
decode an object than to fetch it.
"""

import asyncio
import contextlib
import json
import urllib.request
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from typing import Any

import aiohttp
import kubernetes
import tenacity
from aiohttp.http import HttpProcessingError
from kubernetes.aio.client import ApiClient, Configuration

from virtualflow_api.job import GROUP, PLURAL, VERSION
from virtualflow_api.pool import POOL_PLURAL

Object = dict[str, Any]

CONCURRENT_REQUESTS = 16
THROTTLED_TRIES = 4
MAX_THROTTLED_SECONDS = 10
PAGE_SIZE = 100
REQUEST_TIMEOUT = aiohttp.ClientTimeout(connect=10, sock_read=30)


@dataclass(frozen=True)
class Resource:
    """A kind of object, by the parts of its URL."""

    root: str
    plural: str

    def path(self, namespace: str | None, name: str = "") -> str:
        scope = f"/namespaces/{namespace}" if namespace else ""
        return f"{self.root}{scope}/{self.plural}/{name}".removesuffix("/")


JOBS = Resource(f"/apis/{GROUP}/{VERSION}", PLURAL)
POOLS = Resource(f"/apis/{GROUP}/{VERSION}", POOL_PLURAL)
NODES = Resource("/api/v1", "nodes")
PODS = Resource("/api/v1", "pods")
SECRETS = Resource("/api/v1", "secrets")
VOLUME_CLAIMS = Resource("/api/v1", "persistentvolumeclaims")
EVENTS = Resource("/api/v1", "events")
NETWORK_POLICIES = Resource("/apis/networking.k8s.io/v1", "networkpolicies")
DISRUPTION_BUDGETS = Resource("/apis/policy/v1", "poddisruptionbudgets")
LEASES = Resource("/apis/coordination.k8s.io/v1", "leases")
RESOURCE_CLAIMS = Resource("/apis/resource.k8s.io/v1", "resourceclaims")
CLAIM_TEMPLATES = Resource("/apis/resource.k8s.io/v1", "resourceclaimtemplates")
RESOURCE_SLICES = Resource("/apis/resource.k8s.io/v1", "resourceslices")


class Rejected(Exception):
    """The API server refused the request, and would refuse it again."""

    def __init__(self, code: int, body: bytes) -> None:
        try:
            status = json.loads(body)
            self.reason, message = str(status.get("reason", "")), str(status["message"])
        except (ValueError, KeyError, AttributeError):
            self.reason, message = "", body.decode(errors="replace")
        super().__init__(message)
        self.code = code


class Unavailable(Exception):
    """The API server is out of reach, overloaded or failing. A write may have taken effect all the same."""

    def __init__(self, message: str = "", answer: Rejected | None = None) -> None:
        super().__init__(message)
        self.answer = answer
        """What the server said, if it answered at all."""


def load_configuration(kubeconfig: str | None, context: str | None = None) -> Any:
    """Loads the named kubeconfig, or else the pod's service account. It never looks for a kubeconfig by itself."""
    configuration = Configuration(connection_pool_maxsize=0)  # No limit, so that open streams hold up no request.
    # Otherwise aiohttp looks for a proxy and a .netrc before each request, on a thread.
    configuration.client_session_kwargs = {"trust_env": bool(urllib.request.getproxies())}
    # The loaders of `kubernetes.aio` would not renew the token of a credential plugin when it expires.
    if kubeconfig:
        kubernetes.config.load_kube_config(kubeconfig, context, client_configuration=configuration)
    else:
        kubernetes.config.load_incluster_config(client_configuration=configuration)
    return configuration


class Client:
    """A pool of connections to the API server. Each call raises `Rejected` or `Unavailable` if it fails."""

    def __init__(self, configuration: Any, fence: Callable[[], None] = lambda: None) -> None:
        """`fence` is called right before each request, and may raise `Unavailable`."""
        self._fence = fence
        self._client = ApiClient(configuration)
        self._client.user_agent = "virtualflow"
        self._slots = asyncio.Semaphore(CONCURRENT_REQUESTS)

    async def request(
        self, method: str, path: str, body: object = None, content_type: str = "application/json", **query: str
    ) -> Object:
        with _unavailable_if_cut_off(f"{method} {path}"):
            return json.loads(await self.request_bytes(method, path, body, content_type, **query))

    async def request_bytes(
        self, method: str, path: str, body: object = None, content_type: str = "application/json", **query: str
    ) -> bytes:
        """Returns the body of the answer. If the server throttles the request, it is sent again a few times."""

        async def send() -> tuple[aiohttp.ClientResponse, bytes]:
            async with self._slots, await self._send(method, path, query, body, content_type) as response:
                return response, await response.read()

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_result(lambda answer: answer[0].status == 429),
            wait=_retry_after,
            stop=tenacity.stop_after_attempt(THROTTLED_TRIES),
            retry_error_callback=_last_answer,
        )
        with _unavailable_if_cut_off(f"{method} {path}"):
            response, data = await retrying.wraps(send)()
        if response.status >= 300:
            raise _failure(f"{method} {path}", response.status, data)
        return data

    async def stream(self, path: str, **query: str) -> AsyncGenerator[bytes, None]:
        """Yields the body of a GET in pieces, as they arrive."""
        with _unavailable_if_cut_off(f"GET {path}"):
            async with await self._send("GET", path, query, None, "application/json") as response:
                if response.status >= 300:
                    raise _failure(f"GET {path}", response.status, await response.read())
                async for piece in response.content.iter_any():
                    yield piece

    async def delete(self, path: str, options: Object) -> Object | None:
        """Returns None if there is no such object, or if it does not meet the preconditions in `options`."""
        try:
            return await self.request("DELETE", path, options)
        except Rejected as error:
            if error.code not in (404, 409):
                raise
            return None

    async def apply(self, kind: Resource, resource: Object) -> None:
        """Creates or updates an object by server-side apply."""
        path = kind.path(resource["metadata"]["namespace"], resource["metadata"]["name"])
        await self.request(
            "PATCH", path, resource, "application/apply-patch+yaml", fieldManager="virtualflow", force="true"
        )

    async def find(self, path: str) -> Object | None:
        """Returns None if there is no such object."""
        try:
            return await self.request("GET", path)
        except Rejected as error:
            if error.code != 404:
                raise
            return None

    async def pages(self, path: str, **query: str) -> AsyncIterator[Object]:
        """Lists a collection, as it was at one resource version."""
        while True:
            page = await self.request("GET", path, None, limit=str(PAGE_SIZE), **query)
            yield page
            if not (token := page["metadata"].get("continue")):
                return
            query["continue"] = token

    async def aclose(self) -> None:
        await self._client.close()

    async def _send(
        self, method: str, path: str, query: dict[str, str], body: object, content_type: str
    ) -> aiohttp.ClientResponse:
        request = await self._client.param_serialize(
            method,
            path,
            query_params=list(query.items()),
            header_params={"Accept": "application/json, */*", "Content-Type": content_type},
            body=body,
            auth_settings=["BearerToken"],
        )
        self._fence()
        return (await self._client.call_api(*request, _request_timeout=REQUEST_TIMEOUT)).response


def _last_answer(state: tenacity.RetryCallState) -> Any:
    assert state.outcome
    return state.outcome.result()


def _retry_after(state: tenacity.RetryCallState) -> float:
    seconds = _last_answer(state)[0].headers.get("Retry-After", "")
    return min(int(seconds) if seconds.isdecimal() else 1, MAX_THROTTLED_SECONDS)


@contextlib.contextmanager
def _unavailable_if_cut_off(what: str) -> Iterator[None]:
    try:
        yield
    except (aiohttp.ClientError, HttpProcessingError, OSError, ValueError) as error:
        # A ValueError comes from JSON that was cut short.
        raise Unavailable(f"{what}: {str(error) or type(error).__name__}") from None


def _failure(what: str, code: int, body: bytes) -> Exception:
    rejected, may_pass = Rejected(code, body), code in (401, 408, 429) or code >= 500
    return Unavailable(f"{what}: {code} {rejected}", rejected) if may_pass else rejected
