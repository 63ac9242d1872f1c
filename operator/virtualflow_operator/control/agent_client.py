"""HTTP requests to one worker's agent."""

import asyncio
import ssl
from typing import Protocol

import aiohttp

from virtualflow_api.messages import DESIRED_STATE_PATH, MAX_MESSAGE_BYTES, REPORT_PATH, Port


class BadAnswer(Exception):
    pass


class OtherProtocol(Exception):
    """The agent is of a protocol whose reports cannot be had at all."""

    def __init__(self, protocol: int) -> None:
        self.protocol = protocol


class AgentClient(Protocol):
    """Requests raise `ConnectionRefusedError` if the port is closed, another `OSError`, or `BadAnswer`."""

    async def get_report(self, after: int, wait: float) -> bytes:
        """The agent answers once its report's revision is above `after`, or when `wait` seconds have passed."""

    async def put_desired_state(self, body: str) -> None: ...

    async def probe(self) -> None:
        """Returns if the worker's process runs, even while a call into C keeps its agent from answering."""

    async def knock(self) -> None:
        """Returns if the port of the worker's engine takes a connection, which the job's NetworkPolicy forbids."""

    async def close(self) -> None: ...


class HttpAgentClient:
    def __init__(self, address: str, context: ssl.SSLContext | None = None) -> None:
        """`context` is the job's, and is not needed for an address that is a folder."""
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
        """Agents of protocol 1 do, over plain HTTP. Taken for silent, their workers would be replaced."""
        url = self._url.replace("https:", "http:") + REPORT_PATH
        try:
            async with self._session.get(url, allow_redirects=False) as response:
                return response.status == 401
        except aiohttp.ClientError:
            return False

    async def _request(self, method: str, url: str, body: str | None = None) -> bytes:
        # Workers run users' code: follow no redirect, inflate nothing, and read a bounded amount.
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
