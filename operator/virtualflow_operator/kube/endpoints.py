"""The operator's HTTP endpoints. They run on its event loop, because its caches may be read only there."""

import contextlib
import logging
from collections.abc import AsyncIterator, Callable

from aiohttp import web
from aiohttp.typedefs import Handler

log = logging.getLogger(__name__)

HEALTH_PORT = 8080
METRICS_PORT = 9090


@contextlib.asynccontextmanager
async def serving(address: str, port: int, path: str, handler: Handler) -> AsyncIterator[None]:
    application = web.Application()
    application.router.add_get(path, handler)
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, address, port).start()
        yield
    finally:
        await runner.cleanup()


def health_handler(find_fault: Callable[[], str | None]) -> Handler:
    async def answer(request: web.Request) -> web.Response:
        if fault := find_fault():
            log.error("the operator needs a restart: %s", fault)
        return web.json_response({"loops": fault or "running"}, status=500 if fault else 200)

    return answer
