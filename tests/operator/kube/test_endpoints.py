import asyncio

import aiohttp
from aiohttp.test_utils import unused_port

from virtualflow_operator.kube.endpoints import health_handler, serving


def test_the_health_check_fails_with_the_fault():
    faults, port = iter([None, "a reconcile has hung"]), unused_port()

    async def probe():
        async with aiohttp.request("GET", f"http://127.0.0.1:{port}/healthz") as response:
            return response.status, await response.json()

    async def scenario():
        async with serving("127.0.0.1", port, "/healthz", health_handler(lambda: next(faults))):
            return await probe(), await probe()

    assert asyncio.run(scenario()) == ((200, {"loops": "running"}), (500, {"loops": "a reconcile has hung"}))
