"""The server for the metrics. They name every tenant's jobs, so it can check who asks.

As in controller-runtime, a scraper shows a bearer token over HTTPS, and the API server says whose it is and whether
they may get /metrics.
"""

import asyncio
import contextlib
import hashlib
import logging
import ssl
import time
from collections.abc import AsyncIterator
from http import HTTPStatus
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CollectorRegistry
from prometheus_client.aiohttp import make_aiohttp_handler

from virtualflow_operator.kube.client import Client, Rejected, Unavailable

log = logging.getLogger(__name__)

PORT = 9090
PATH = "/metrics"
ALLOWED_SECONDS = 60
RELOAD_SECONDS = 60


class ScraperCheck:
    """A middleware that admits only scrapers whose bearer token may get /metrics."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._allowed_until: dict[bytes, float] = {}
        """The time until which each token's hash is admitted. Refusals are not kept, so strangers cannot fill it."""

    @web.middleware
    async def admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not token or not token.isascii():
            return web.Response(status=HTTPStatus.UNAUTHORIZED, text="Show a bearer token.\n")
        name, now = hashlib.sha256(token.encode()).digest(), time.monotonic()
        self._allowed_until = {each: until for each, until in self._allowed_until.items() if until > now}
        if name not in self._allowed_until:
            try:
                if refusal := await self._review(token):
                    return refusal
            except (Rejected, Unavailable) as error:
                log.warning("a scraper's token cannot be reviewed: %s", error)
                return web.Response(status=HTTPStatus.SERVICE_UNAVAILABLE, text="The token cannot be reviewed.\n")
            self._allowed_until[name] = now + ALLOWED_SECONDS
        return await handler(request)

    async def _review(self, token: str) -> web.Response | None:
        """Returns the refusal, if there is one."""
        path = "/apis/authentication.k8s.io/v1/tokenreviews"
        found = (await self._client.request("POST", path, {"spec": {"token": token}}))["status"]
        if not found.get("authenticated"):
            return web.Response(status=HTTPStatus.UNAUTHORIZED, text="The API server does not accept this token.\n")
        user = found["user"]
        asked = {name: user[name] for name in ("uid", "groups", "extra") if name in user}
        asked |= {"user": user["username"], "nonResourceAttributes": {"path": PATH, "verb": "get"}}
        path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        if not (await self._client.request("POST", path, {"spec": asked}))["status"].get("allowed"):
            return web.Response(status=HTTPStatus.FORBIDDEN, text=f"{user['username']} may not get {PATH}.\n")
        return None


@contextlib.asynccontextmanager
async def serving(
    address: str, registry: CollectorRegistry, certificate: Path | None, client: Client
) -> AsyncIterator[None]:
    """Serves the metrics on the operator's event loop, the only place where its caches may be read.

    Without a certificate it uses plain HTTP, and admits everyone.
    """
    application = web.Application(middlewares=[ScraperCheck(client).admit] if certificate else [])
    application.router.add_get(PATH, make_aiohttp_handler(registry))
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
    await runner.setup()
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(runner.cleanup)
        context = None
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate / "tls.crt", certificate / "tls.key")
            stack.callback(asyncio.create_task(_follow_renewals(context, certificate)).cancel)
        await web.TCPSite(runner, address, PORT, ssl_context=context).start()
        yield


async def _follow_renewals(context: ssl.SSLContext, certificate: Path) -> None:
    while True:
        await asyncio.sleep(RELOAD_SECONDS)
        try:
            context.load_cert_chain(certificate / "tls.crt", certificate / "tls.key")
        except OSError as error:
            log.warning("the certificate in %s cannot be read: %s", certificate, error)
