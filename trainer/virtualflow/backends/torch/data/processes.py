"""Runs a reader's methods, in the worker itself or in loader processes.

PyTorch's own processes follow a sampler from start to end. These take any request at any time, because a worker's
virtual nodes change in mid-pass, and it may need any other node's rows when an exchange breaks.
"""

import collections
import contextlib
import functools
import multiprocessing
import multiprocessing.util
import os
import pickle
import select
import signal
import stat
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch

from virtualflow.backends.torch.data import transfer
from virtualflow.backends.torch.data.readers import Reader
from virtualflow.backends.torch.data.seeding import Seeder
from virtualflow.backends.torch.internals.worker_info import set_worker_info
from virtualflow.core.state.generators import reachable
from virtualflow.core.streams import Stream
from virtualflow.core.tracebacks import shorten

Pending = Callable[[], Any]
"""Waits for a request's result, and returns it. It may be called again."""


@dataclass(frozen=True)
class Settings:
    """The arguments of `DataLoader` that concern its processes."""

    count: int
    prefetch: int
    """How many batches each process loads ahead."""
    context: Any
    init: Callable[[int], None] | None
    timeout: float


class Processes:
    """The loader processes of one pass. With none, a request runs in this process when its result is first asked for.

    They start with the first request, and end with `stop` or with the worker.
    """

    def __init__(self, reader: Reader, settings: Settings, stream: Stream) -> None:
        self.reader = reader
        self._settings = settings
        self._stream = stream
        self._running: list[_Process] = []
        self._lock = threading.RLock()

    def start(self) -> None:
        with self._lock:
            for number in range(len(self._running), self._settings.count):
                self._running.append(_Process(self.reader, self._settings, self._stream, number))

    def submit(self, turn: int, method: str, *arguments: Any) -> Pending:
        """Has the reader call one of its methods, in the process whose turn it is."""
        if not self._settings.count:
            return functools.cache(lambda: getattr(self.reader, method)(*arguments))
        with self._lock:
            self.start()
            process = self._running[turn % len(self._running)]
            answer = process.ask(method, arguments)

        def wait() -> Any:
            with self._lock:
                if not answer and process not in self._running:  # A script may keep a batch after its pass.
                    answer.append((self.submit(turn, method, *arguments)(), None))
                while not answer:
                    process.hear()
            result, error = answer[0]
            if error:
                raise error
            return result

        return wait

    def stop(self) -> None:
        with self._lock:
            while self._running:
                self._running.pop().stop()


class _Process:
    def __init__(self, reader: Reader, settings: Settings, stream: Stream, number: int) -> None:
        context = settings.context or multiprocessing.get_context("fork")
        self._number, self._timeout = number, settings.timeout or None
        self._waiting: collections.deque[list[Any]] = collections.deque()
        self._connection: Connection
        self._connection, theirs = context.Pipe()
        arguments = theirs, reader, settings.init, settings.count, stream, number
        self._process = context.Process(target=_serve, args=arguments, name=f"loader-{number}", daemon=True)
        self._process.start()
        theirs.close()
        # At exit this runs before multiprocessing waits for its children, and never in a forked child.
        self.stop = multiprocessing.util.Finalize(self, _stop, (self._process, self._connection), exitpriority=0)

    def ask(self, method: str, arguments: tuple[Any, ...]) -> list[Any]:
        """Returns a list into which `hear` will put the result and the error."""
        with contextlib.suppress(ConnectionError):  # `hear` reports it.
            self._connection.send_bytes(pickle.dumps((method, arguments)))
        self._waiting.append([])
        return self._waiting[-1]

    def hear(self) -> None:
        """Waits for the oldest answer."""
        if not self._connection.poll(self._timeout):
            raise RuntimeError(f"Loader process {self._number} gave no batch within timeout={self._timeout} seconds.")
        try:
            answer = transfer.receive(self._connection)
        except (EOFError, ConnectionError):
            self._process.join(5)
            raise RuntimeError(
                f"Loader process {self._number} has ended with exit code {self._process.exitcode}. If it ran out of "
                "memory, lower num_workers or prefetch_factor. With num_workers=0 the cause may be easier to see."
            ) from None
        self._waiting.popleft().append(answer)


def _stop(process: Any, connection: Connection) -> None:
    connection.close()
    process.kill()
    process.join()


def _serve(
    connection: Connection, reader: Reader, init: Callable[[int], None] | None, count: int, stream: Stream, number: int
) -> None:
    # These signals may go to the whole process group, and a worker that is told to leave still needs batches.
    for each in (signal.SIGTERM, signal.SIGINT):
        signal.signal(each, lambda number, frame: None)
    _drop_sockets(connection, reader)
    threading.Thread(target=_end_with_worker, args=(connection,), daemon=True).start()
    torch.set_num_threads(1)
    Seeder().seed(stream.at("process", number))
    seed = stream.key()[0] + number
    torch.default_generator.manual_seed(seed)  # As in PyTorch, `torch.initial_seed()` is the process's seed.
    set_worker_info(number, count, seed, reader.recipe.dataset)
    while True:
        try:
            method, arguments = pickle.loads(connection.recv_bytes())
        except (EOFError, ConnectionError):
            return
        try:
            if init:
                init(number)
                init = None
            transfer.send(connection, (getattr(reader, method)(*arguments), None))
        except Exception as error:
            with contextlib.suppress(ConnectionError):
                transfer.send(connection, (None, _sendable(error, number)))


def _sendable(error: Exception, number: int) -> Exception:
    shorten(error)
    where = f"It was raised in loader process {number}:\n{''.join(traceback.format_exception(error))}"
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(where)
    return error


def _drop_sockets(connection: Connection, reader: Reader) -> None:
    """Lets go of the worker's sockets, so that its peers see them close when it closes them. The dataset's own stay."""
    kept = {0, 1, 2, connection.fileno()}
    for each in reachable(reader.recipe):
        if hasattr(type(each), "fileno"):
            with contextlib.suppress(Exception):
                kept.add(each.fileno())
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in set(map(int, os.listdir("/dev/fd"))) - kept:
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                os.dup2(nothing, descriptor)  # The number stays taken, since an inherited object may yet close it.
    os.close(nothing)


def _end_with_worker(connection: Connection) -> None:
    hang_up = select.poll()
    hang_up.register(connection.fileno(), select.POLLHUP)
    hang_up.poll()
    os._exit(0)
