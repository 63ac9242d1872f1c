"""The warm process: `python server.py ARGUMENTS...` runs a script's preamble, and then forks a worker on each request.

Its standard input is a socket, and it ends when that is closed. Each message there carries a connection. One that
carries nothing else asks how many steps of the preamble have left the process fit to fork. A request for a worker also
carries the worker's three standard streams, and the connection gives the rest as JSON. The answers are lines:
`pid N`, and later `code N`. A request that is refused gets none.

It imports only from the standard library, and little of that, since a worker has whatever it has imported.
"""

import builtins
import contextlib
import gc
import json
import os
import runpy
import signal
import socket
import sys
import tempfile
import warnings
from collections.abc import Iterator
from importlib.machinery import PathFinder, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

PREAMBLE_VARIABLE = "VIRTUALFLOW_PREAMBLE"
FORK_SAFE_THREADS = {"jemalloc_bg_thd\n"}
"""pyarrow's allocator starts this thread, and does without it in a fork."""
SAFE_FILES = {"/dev/null", "/dev/urandom"}


class Imports:
    """Runs a preamble, and keeps what a fork needs to know of it."""

    def __init__(self, steps: list[str], channel: int) -> None:
        self.environment = dict(os.environ)
        self.read: set[str] = set()
        """The environment variables that the steps have asked for."""
        self.changes: dict[str, str | None] = {}
        """The changes that libraries have made to the environment. The script makes its own again."""
        self._settings: set[str] = set()
        self._folders: list[str] = []
        self._own_files = {0, 1, 2, channel}
        with self._watching():
            self.good_steps = next((index for index, step in enumerate(steps) if not self._run(step)), len(steps))
        self.is_complete = self.good_steps == len(steps)
        sys.stdout.flush()
        sys.stderr.flush()
        self.output = os.pread(2, os.fstat(2).st_size, 0)

    def suit(self, request: dict[str, Any]) -> bool:
        """Returns whether a cold start with the request's environment and folder would have imported the same."""
        packages = {name.partition(".")[0] for name in sys.modules} - {"__main__"}
        shadows = (PathFinder.find_spec(name, [request["folder"]]) for name in packages)
        is_alike = all(request["environment"].get(name) == self.environment.get(name) for name in self.read)
        return is_alike and not any(spec and spec.origin for spec in shadows)

    def _run(self, step: str) -> bool:
        """Runs a step, and returns whether a fork would still be as good as a process of its own."""
        before = _copy_environment()
        try:
            exec(step, {"environ": os.environ})
        except BaseException:  # The script meets the same error, and reports it.
            return False
        after = _copy_environment()
        changes = {name: after.get(name) for name in {*before, *after} if before.get(name) != after.get(name)}
        if step.startswith("environ"):
            self._settings |= changes.keys()
            return True
        self.changes |= changes
        # A temporary folder would be removed by the first fork that ends.
        has_folder = any(map(os.path.exists, self._folders))
        return not (self._settings & changes.keys() or has_folder or _has_open_file(self._own_files) or _has_company())

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        plain, make_folder, read, folders = type(os.environ), tempfile.mkdtemp, self.read, self._folders

        class Listed(str):
            """A name that came from `keys`, as those in `dict(os.environ)` do."""

        class Watched(plain):  # type: ignore[misc, valid-type]
            """Notes the variables that are asked for by name. A copy of all says nothing about which matter."""

            def __getitem__(self, name: str) -> str:
                if not isinstance(name, Listed):
                    read.add(name)
                return str(super().__getitem__(name))

            def keys(self) -> Any:
                return dict.fromkeys(map(Listed, self)).keys()

            def copy(self) -> dict[str, str]:
                return _copy_environment()

            def items(self) -> Any:
                return _copy_environment().items()

        def noting(*arguments: Any, **options: Any) -> Any:
            folders.append(make_folder(*arguments, **options))
            return folders[-1]

        os.environ.__class__, tempfile.mkdtemp = Watched, noting
        yield
        os.environ.__class__, tempfile.mkdtemp = plain, make_folder


def _copy_environment() -> dict[str, str]:
    """Returns the environment, without counting as a reader of each variable."""
    return {os.fsdecode(name): os.fsdecode(value) for name, value in os.environb.items()}


def _has_open_file(known: set[int]) -> bool:
    """Returns whether forks would share a further file, device or writable mapping. Starting CUDA opens some."""
    for number in set(map(int, os.listdir("/proc/self/fd"))) - known:
        with contextlib.suppress(FileNotFoundError):  # The listing's own is closed by now.
            if os.readlink(f"/proc/self/fd/{number}") not in SAFE_FILES:
                return True
    with open("/proc/self/maps", "rb") as maps:
        return b" rw-s " in maps.read()


def _has_company() -> bool:
    """Returns whether there is a thread or a child process, which a fork would lack."""
    if _threads():  # OpenBLAS ends its threads at a fork, and starts them again when it needs them.
        if not (pid := _fork()):
            os._exit(0)
        os.waitpid(pid, 0)
    with contextlib.suppress(ChildProcessError):
        os.waitpid(-1, os.WNOHANG)
        return True
    return bool(_threads())


def _threads() -> set[str]:
    names = set()
    for thread in set(os.listdir("/proc/self/task")) - {str(os.getpid())}:
        with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/comm", errors="replace") as name:
            names.add(name.read())
    return names - FORK_SAFE_THREADS


def _fork() -> int:
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # It is about the threads above.
        return os.fork()


def _answer(connection: socket.socket, kind: str, number: int) -> None:
    with contextlib.suppress(OSError):
        connection.send(f"{kind} {number}\n".encode(), socket.MSG_NOSIGNAL)


def serve(channel: socket.socket, imports: Imports) -> dict[str, Any]:
    """Answers requests. It returns only in a fork, which then has a session and its streams, with the request."""
    workers: dict[int, socket.socket] = {}

    def reap(*_: object) -> None:
        while workers and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            with workers.pop(ended[0]) as connection:
                _answer(connection, "code", os.waitstatus_to_exitcode(ended[1]))

    usual_handler = signal.signal(signal.SIGCHLD, reap) or signal.SIG_DFL
    while True:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        descriptors = socket.recv_fds(channel, 1, 4)[1]
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        if not descriptors:
            os._exit(0)
        connection, streams = socket.socket(fileno=descriptors[0]), descriptors[1:]
        if not streams:
            with connection:
                _answer(connection, "steps", imports.good_steps)
            if not imports.is_complete:
                os._exit(0)
            continue
        request: dict[str, Any] = {}
        with contextlib.suppress(OSError, ValueError), connection.makefile("rb") as file:
            request = json.loads(file.read())
        if not (request and imports.suit(request)):
            connection.close()
        elif pid := _fork():
            workers[pid] = connection
        else:
            os.setsid()
            _answer(connection, "pid", os.getpid())
            for each in (channel, connection, *workers.values()):
                each.close()
            for number, stream in enumerate(streams):
                os.dup2(stream, number)
                os.close(stream)
            signal.signal(signal.SIGCHLD, usual_handler)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
            return request
        for stream in streams:
            os.close(stream)


def become_worker() -> dict[str, Any]:
    """Warms this process up, and returns in each fork, once that differs from a cold start only by its imports."""
    channel = socket.socket(fileno=os.dup(0))
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update({"__annotations__": {}} if sys.version_info < (3, 14) else {}, __builtins__=builtins)
    folder, steps = json.loads(os.environ.pop(PREAMBLE_VARIABLE))
    sys.path[0], sys.argv = folder, sys.argv[1:]
    gc.disable()  # What imports make lives for good, and a fork that scanned it would copy all of its pages.
    imports = Imports(steps, channel.fileno())
    gc.freeze()
    gc.enable()

    request = serve(channel, imports)
    os.chdir(request["directory"])
    environment = {
        name: value for name, value in (request["environment"] | imports.changes).items() if value is not None
    }
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update(environment)
    sys.path[sys.path.index(folder)] = request["folder"]
    sys.orig_argv = request["python"] + request["arguments"]
    # Python's own generator reseeds itself at a fork.
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
    with contextlib.suppress(OSError):
        os.write(2, imports.output)
    return request


def load_script(arguments: list[str]) -> CodeType:
    sys.argv = arguments
    path = os.path.join(os.getcwd(), arguments[0])
    loader = SourceFileLoader("__main__", path)
    vars(sys.modules["__main__"]).update(__file__=path, __cached__=None, __loader__=loader)
    return compile(loader.get_data(path), path, "exec", dont_inherit=True)


if __name__ == "__main__":
    words = become_worker()["arguments"]
    try:
        if words[0] == "-m":
            sys.argv = ["-m", *words[2:]]
            runpy._run_module_as_main(words[1])  # type: ignore[attr-defined]  # The interpreter calls this for -m.
        else:
            exec(load_script(words), vars(sys.modules["__main__"]))
    except BaseException as error:
        # A bare `raise` in the outermost frame adds no line, so the traceback is that of a cold start.
        error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
        raise
