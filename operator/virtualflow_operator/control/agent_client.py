"""HTTP requests to one worker's agent."""

import asyncio
from typing import Protocol

import aiohttp

from virtualflow_api.messages import MAX_MESSAGE_BYTES, ORDERS_PATH, REPORT_PATH, Port


class BadAnswer(Exception):
    pass


class AgentClient(Protocol):
    """Requests raise `ConnectionRefusedError` if the port is closed, another `OSError`, or `BadAnswer`."""

    async def get_report(self, after: int, wait: float) -> bytes:
        """The agent answers once its report's revision is above `after`, or when `wait` seconds have passed."""

    async def put_orders(self, body: str) -> None: ...

    async def probe(self) -> None:
        """Returns if the worker's process runs, even while a call into C keeps its agent from answering."""

    async def close(self) -> None: ...


class HttpAgentClient:
    def __init__(self, address: str, token: str) -> None:
        self._address = address
        connector: aiohttp.BaseConnector
        if address.startswith("/"):
            connector, url = aiohttp.UnixConnector(f"{address}/{Port.AGENT}"), "http://agent"
        else:
            host = f"[{address}]" if ":" in address else address
            connector, url = aiohttp.TCPConnector(), f"http://{host}:{Port.AGENT}"
        self._session = aiohttp.ClientSession(
            url, connector=connector, headers={"Authorization": f"Bearer {token}"}, auto_decompress=False
        )

    async def get_report(self, after: int, wait: float) -> bytes:
        return await self._request("GET", f"{REPORT_PATH}?after={after}&wait={wait}")

    async def put_orders(self, body: str) -> None:
        await self._request("PUT", ORDERS_PATH, body)

    async def probe(self) -> None:
        # ZeroMQ greets whoever connects, from a thread that needs no Python. The kernel alone would send nothing.
        if self._address.startswith("/"):
            reader, writer = await asyncio.open_unix_connection(f"{self._address}/{Port.BOARD}")
        else:
            reader, writer = await asyncio.open_connection(self._address, Port.BOARD)
        try:
            if await reader.read(1) != b"\xff":
                raise ConnectionError("no greeting")
        finally:
            writer.close()

    async def close(self) -> None:
        await self._session.close()

    async def _request(self, method: str, path: str, body: str | None = None) -> bytes:
        # Workers run users' code: follow no redirect, inflate nothing, and read a bounded amount.
        try:
            async with self._session.request(method, path, data=body, allow_redirects=False) as response:
                if response.status != 200:
                    raise BadAnswer(f"HTTP status {response.status}")
                answer = bytearray()
                async for chunk in response.content.iter_any():
                    answer += chunk
                    if len(answer) > MAX_MESSAGE_BYTES:
                        raise BadAnswer(f"more than {MAX_MESSAGE_BYTES} bytes")
                return bytes(answer)
        except aiohttp.ClientError as error:
            closed = isinstance(error, aiohttp.ClientConnectorError) and isinstance(
                error.os_error, ConnectionRefusedError | FileNotFoundError
            )
            raise (ConnectionRefusedError if closed else ConnectionError)(repr(error)) from None
