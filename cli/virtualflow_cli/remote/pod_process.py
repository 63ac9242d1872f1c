"""A command that runs in a pod's container, as under `kubectl exec --stdin`."""

import contextlib
import io
import time
from collections.abc import Iterator
from typing import Any

from kubernetes.stream.ws_client import STDERR_CHANNEL, STDIN_CHANNEL, STDOUT_CHANNEL, create_websocket
from websocket import ABNF, WebSocketException, WebSocketTimeoutException

from virtualflow_cli.errors import ClusterError

PING_SECONDS = 20
"""A load balancer would take a longer silence for the end."""
FRAME_BYTES = 1 << 18
MAX_ERROR_BYTES = 1 << 16


class CutOff(ClusterError):
    """A command in a pod could not be started or was cut off, as happens when the pod goes."""


class PodProcess(io.RawIOBase):
    """Reads as the command's standard output. Closing it ends the command's standard input.

    The library's own `WSClient` joins all frames that are waiting, which takes minutes for 100 MB.
    """

    def __init__(self, pod: str, configuration: Any, url: str, headers: dict[str, str], patience: float) -> None:
        """A read gives up after a silence of `patience` seconds."""
        self.errors = b""
        """The end of what the command has written to standard error."""
        self._pod, self._patience, self._unread = pod, patience, memoryview(b"")
        self._socket: Any = None
        with self._explaining():
            self._socket = create_websocket(configuration, url, headers)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._unread and self._socket.connected:
            channel, data = self._receive()
            if channel == STDOUT_CHANNEL:
                self._unread = data
            elif channel == STDERR_CHANNEL:
                self.errors = (self.errors + data)[-MAX_ERROR_BYTES:]
        count = min(len(buffer), len(self._unread))
        buffer[:count], self._unread = self._unread[:count], self._unread[count:]
        return count

    def send(self, data: bytes) -> None:
        """Writes to the command's standard input. If the command has ended, the next read shows that."""
        self._socket.settimeout(None)
        with contextlib.suppress(WebSocketException, OSError):
            for start in range(0, len(data), FRAME_BYTES):
                self._socket.send_binary(bytes([STDIN_CHANNEL]) + data[start : start + FRAME_BYTES])

    def close(self) -> None:
        if self._socket:
            self._socket.close(timeout=0)
            self._socket.shutdown()
        super().close()

    def _receive(self) -> tuple[int | None, memoryview]:
        """Returns the next frame's channel, if it has one, and its data."""
        deadline = time.monotonic() + self._patience
        with self._explaining():
            self._socket.settimeout(PING_SECONDS)
            while time.monotonic() < deadline:
                with contextlib.suppress(WebSocketTimeoutException):
                    kind, frame = self._socket.recv_data()
                    return frame[0] if frame and kind != ABNF.OPCODE_CLOSE else None, memoryview(frame)[1:]
                self._socket.ping()
            raise TimeoutError(f"it has sent nothing for {self._patience} s")

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (WebSocketException, OSError) as error:
            if getattr(error, "status_code", None) == 403:
                fact = f"You may not run a command in the pod {self._pod}."
                raise ClusterError(f"{fact} It needs the right to pods/exec.", 403) from None
            cause = str(error).partition(" -+-+- ")[0]  # The library goes on with all headers of a refusal.
            raise CutOff(f"A command in the pod {self._pod} was refused or cut off: {cause[:200]}.") from None
