"""HTTP requests to one worker's agent."""

import asyncio
import ssl
from typing import Protocol

import aiohttp

from virtualflow_api.messages import DESIRED_STATE_PATH, MAX_MESSAGE_BYTES, REPORT_PATH, Port


class BadAnswer(Exception):
    """What answered at a worker's address is not that worker's agent, or its answer is not valid."""


class OtherProtocol(Exception):
    """The agent speaks a protocol so old that not even the header of a report can be fetched."""

    def __init__(self, protocol: int) -> None:
        self.protocol = protocol


class AgentClient(Protocol):
    """A connection to one agent.

    A request that fails raises `ConnectionRefusedError` if the port is closed, and else `OSError` or `BadAnswer`.
    """

    async def get_report(self, after: int, wait: float) -> bytes:
        """Returns the agent's report once its revision is above `after`, or when `wait` seconds have passed."""

    async def put_desired_state(self, body: str) -> None: ...

    async def probe(self) -> None:
        """Returns if the worker's process runs, even while a call into C keeps its agent from answering."""

    async def knock(self) -> None:
        """Returns if the port of the worker's engine takes a connection, which the job's NetworkPolicy forbids."""

    async def close(self) -> None: ...


class HttpAgentClient:
    """An `AgentClient` that uses mutual TLS over TCP, or plain HTTP over a Unix socket."""

    def __init__(self, address: str, context: ssl.SSLContext | None = None) -> None:
        """`context` holds the job's certificate. An address that is a folder of Unix sockets needs none."""
        self._address = address
        connector: aiohttp.BaseConnector
        if address.startswith("/"):
            connector, self._url = aiohttp.UnixConnector(f"{address}/{Port.AGENT}"), "http://agent"
        else:
            assert context
            host = f"[{address}]" if ":" in address else address
            connector, self._url = aiohttp.TCPConnector(ssl=context), f"https://{host}:{Port.AGENT}"
        self._session = aiohttp.ClientSession(connector=connector, auto_decompress=False)

    async def get_report(self, after: int, wait: float) -> bytes:
        try:
            return await self._request("GET", f"{self._url}{REPORT_PATH}?after={after}&wait={wait}")
        except BadAnswer:
            if await self._asks_for_a_token():
                raise OtherProtocol(1) from None
            raise

    async def put_desired_state(self, body: str) -> None:
        await self._request("PUT", self._url + DESIRED_STATE_PATH, body)

    async def probe(self) -> None:
        # ZeroMQ greets whoever connects, from a thread that needs no Python. The kernel alone would send nothing.
        if self._address.startswith("/"):
            reader, writer = await asyncio.open_unix_connection(f"{self._address}/{Port.PEER_RPC}")
        else:
            reader, writer = await asyncio.open_connection(self._address, Port.PEER_RPC)
        try:
            if await reader.read(1) != b"\xff":
                raise ConnectionError("no greeting")
        finally:
            writer.close()

    async def knock(self) -> None:
        _, writer = await asyncio.open_connection(self._address, Port.ENGINE)
        writer.close()

    async def close(self) -> None:
        await self._session.close()

    async def _asks_for_a_token(self) -> bool:
        """Detects an agent of protocol 1, whose worker would otherwise be taken for silent and be replaced."""
        url = self._url.replace("https:", "http:") + REPORT_PATH
        try:
            async with self._session.get(url, allow_redirects=False) as response:
                return response.status == 401
        except aiohttp.ClientError:
            return False

    async def _request(self, method: str, url: str, body: str | None = None) -> bytes:
        # Workers run users' code, so we follow no redirect, inflate nothing, and read a bounded amount.
        try:
            async with self._session.request(method, url, data=body, allow_redirects=False) as response:
                if response.status != 200:
                    raise BadAnswer(f"HTTP status {response.status}")
                answer = bytearray()
                async for chunk in response.content.iter_any():
                    answer += chunk
                    if len(answer) > MAX_MESSAGE_BYTES:
                        raise BadAnswer(f"more than {MAX_MESSAGE_BYTES} bytes")
                return bytes(answer)
        except aiohttp.ClientSSLError as error:
            raise BadAnswer(f"no TLS with the job's key: {error}") from None
        except aiohttp.ClientError as error:
            closed = isinstance(error, aiohttp.ClientConnectorError) and isinstance(
                error.os_error, ConnectionRefusedError | FileNotFoundError
            )
            raise (ConnectionRefusedError if closed else ConnectionError)(repr(error)) from None
