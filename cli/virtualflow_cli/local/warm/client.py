"""Keeps a job's warm processes, and asks them for workers. Wherever a fork might differ, a worker starts cold."""

import asyncio
import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from virtualflow_api.messages import CONFIG_VARIABLE, KEY_VARIABLE
from virtualflow_cli.local.warm import server
from virtualflow_cli.local.warm.preamble import Launch, imports_any, read_preamble

COLD_START_VARIABLE = "VIRTUALFLOW_COLD_START"
IMPORT_SECONDS = 60
"""Workers wait this long for a warm process's imports. Then they start cold, where a hang is reported."""
ANSWER_SECONDS = 10
SLOW_PACKAGES = "(tensorflow|keras|torch|transformers|virtualflow)"


def _receive(connection: socket.socket, kind: str, seconds: float | None) -> int | None:
    """Returns the next answer's number, or None if there will be none. Raises `TimeoutError` if it is late."""
    connection.settimeout(seconds)
    try:
        line = connection.recv(64, socket.MSG_PEEK).partition(b"\n")[0]
        return int(connection.recv(len(line) + 1).decode().removeprefix(kind))
    except BlockingIOError:
        raise TimeoutError from None
    except (ConnectionError, ValueError):
        return None


class ForkedProcess:
    """A child of the warm process, with the parts of `subprocess.Popen` that a worker's owner uses."""

    def __init__(self, pid: int, connection: socket.socket) -> None:
        self.pid = pid
        self.returncode: int | None = None
        self.is_orphan = False
        """Whether the warm process has ended first, so that nobody learns the exit code."""
        self._connection = connection

    def poll(self) -> int | None:
        try:
            os.readlink(f"/proc/{self.pid}/exe")
        except FileNotFoundError:  # Its peers see it gone already, so the job must not go on without its exit code.
            return self.wait(1)
        except OSError:
            pass
        return self.wait(0)

    def wait(self, timeout: float | None = ANSWER_SECONDS) -> int | None:
        if self.returncode is None and not self.is_orphan:
            with contextlib.suppress(TimeoutError):
                self.returncode = _receive(self._connection, "code", timeout)
                self.is_orphan = self.returncode is None
                self._connection.close()
        return self.returncode


Fork = Callable[[Sequence[int]], ForkedProcess | None]
"""Takes the standard streams, and returns the worker, or None if it has to start cold."""


class WarmProcess:
    """One running `server.py`, which is reached through `channel`. `child` is set if this process has started it."""

    def __init__(self, channel: socket.socket, child: subprocess.Popen[bytes] | None = None) -> None:
        self._channel = channel
        self._child = child
        self._ready_by = time.monotonic() + IMPORT_SECONDS

    @staticmethod
    def launch(
        channel: socket.socket, launch: Launch, steps: Sequence[str], directory: str, environment: Mapping[str, str]
    ) -> subprocess.Popen[bytes]:
        """Starts a server that reads requests from `channel`."""
        common = {name: value for name, value in environment.items() if name not in (CONFIG_VARIABLE, KEY_VARIABLE)}
        with tempfile.TemporaryFile() as output:
            return subprocess.Popen(
                [*launch.python, server.__file__, *launch.arguments],
                env=common | {server.PREAMBLE_VARIABLE: json.dumps([launch.folder, steps])},
                cwd=directory,
                stdin=channel.fileno(),
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    @property
    def is_closed(self) -> bool:
        return self._channel.fileno() < 0

    def good_steps(self) -> int | None:
        """Waits for the imports, and returns how many steps can be forked after. It is None if the process has ended.

        Raises `TimeoutError` if the imports are still going on.
        """
        with contextlib.suppress(ConnectionError), self._connect([]) as connection:
            return _receive(connection, "steps", max(1, self._ready_by - time.monotonic()))
        return None

    def fork(
        self, launch: Launch, directory: str, environment: Mapping[str, str], streams: Sequence[int]
    ) -> ForkedProcess | None:
        request = launch._asdict() | {"directory": directory, "environment": dict(environment)}
        try:
            connection = self._connect(streams)
            connection.settimeout(ANSWER_SECONDS)
            connection.sendall(json.dumps(request).encode())
            connection.shutdown(socket.SHUT_WR)
            pid = _receive(connection, "pid", ANSWER_SECONDS)
        except OSError:
            self.close()  # It must not start this worker later, beside the cold one.
            return None
        return ForkedProcess(pid, connection) if pid else None

    def close(self) -> None:
        """Ends the process. Its workers go on."""
        self._channel.close()
        if self._child:
            self._child.kill()
            self._child.wait()

    def _connect(self, streams: Sequence[int]) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._channel, [b"?"], [theirs.fileno(), *streams])
        return ours


def start_warm_process(
    launch: Launch, steps: Sequence[str], directory: str, environment: Mapping[str, str]
) -> WarmProcess:
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        return WarmProcess(ours, WarmProcess.launch(theirs, launch, steps, directory, environment))


def plan(command: Sequence[str], directory: str, environment: Mapping[str, str]) -> tuple[Launch, list[str]] | None:
    """Returns what a warm process for this command would run, or None if there can be none."""
    if sys.platform != "linux" or environment.get(COLD_START_VARIABLE) or environment.get("PYTHONSAFEPATH"):
        return None  # Only on Linux can a process tell whether it is fit to fork.
    name = os.path.normpath(os.path.join(directory, command[0])) if os.sep in command[0] else command[0]
    program = shutil.which(name, path=environment.get("PATH"))
    launch = Launch.of(program, command[1:], directory) if program else None
    return (launch, read_preamble(launch, directory, environment)) if launch else None


class WarmStarts:
    """Has a warm process for each preamble that the job's script has had, since it may be edited while the job runs."""

    def __init__(self) -> None:
        self._processes: dict[tuple[str, ...], WarmProcess] = {}
        self._unfit: set[tuple[str, ...]] = set()
        """Each of these is a preamble whose last step leaves a process unfit to fork."""

    async def prepare(self, command: Sequence[str], directory: str, environment: Mapping[str, str]) -> Fork | None:
        """Waits until the command can be forked. Returns None if it has to start cold."""
        if not (planned := plan(command, directory, environment)):
            return None
        launch, steps = planned[0], tuple(planned[1])
        while True:
            steps = min((bad[:-1] for bad in self._unfit if steps[: len(bad)] == bad), key=len, default=steps)
            if not imports_any(steps, SLOW_PACKAGES):
                return None
            try:
                if is_new := steps not in self._processes or self._processes[steps].is_closed:
                    self._processes[steps] = start_warm_process(launch, steps, directory, environment)
                good = await asyncio.to_thread(self._processes[steps].good_steps)
            except OSError:
                return None
            if good is not None and good >= len(steps):
                return partial(self._processes[steps].fork, launch, directory, environment)
            self._processes.pop(steps).close()
            if good is not None or is_new:  # An older one has been killed, and is replaced.
                self._unfit.add(steps[: (good or 0) + 1])

    def close(self) -> None:
        while self._processes:
            self._processes.popitem()[1].close()
