"""A simulated worker's `Host`: its process, and its three ports on the simulated network."""

import asyncio
import functools
import io
import json
import signal
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

import zmq
from greenlet import GreenletExit, getcurrent

from testbed.numpy_training.script import files_in
from testbed.simulation.network import OPERATOR, Network
from testbed.simulation.threads import Threads, Wait
from testbed.simulation.world import World
from virtualflow.core import codec
from virtualflow.core.codec import Tree
from virtualflow.core.comm.rpc_server import Answerer
from virtualflow.core.host.agent import AgentBackend
from virtualflow.core.host.process import exit_code_of, outcome_of
from virtualflow_api.messages import DesiredState, Outcome, Peer

POLL_SECONDS = 0.3
"""A simulated wait looks up this often. The real 10 ms would cost most of the simulation's time."""


class SimulatedHost:
    """Stands in for a worker's `Host`. A worker's address is its id. `hosts` has every worker that was ever started."""

    def __init__(
        self, world: World, network: Network, hosts: dict[int, "SimulatedHost"], worker: int, on_exit: "OnExit"
    ) -> None:
        self.id = worker
        self.hosts = hosts
        self.kept: tuple[dict[str, dict[str, bytes]], dict[str, io.BytesIO]] | None = None
        """The folders and the further files that it has handed to the keeper."""
        self._world = world
        self.network = network
        self.clock = Threads(world, worker)
        self.process = SimulatedProcess(self.clock, on_exit)
        self.open_files = 1024
        self.sockets = SimulatedSockets(self)
        self.script = {"script": "simulated"}
        self.rpc_server: SimulatedRpcServer | None = None
        self.agent: AgentBackend | None = None
        self.slowdown = 1.0
        self.wrong_results: float = 0
        """How many of its next results are wrong."""
        self.is_faulty = False

    def open_rpc_server(self, answer: Answerer, allocate: object) -> "SimulatedRpcServer":
        self.rpc_server = SimulatedRpcServer(self, answer)
        return self.rpc_server

    def mesh_sockets(self, listen: str) -> "SimulatedSockets":
        return self.sockets

    def make_output_folder(self, has_storage: bool) -> Path:
        (path := self._world.folder / str(self.id)).mkdir(exist_ok=True)
        return path

    def send_to_keeper(self, address: str, folders: Mapping[str, Path], files: Mapping[str, io.BytesIO]) -> None:
        self.clock.point("send")
        self.clock.sleep(self._world.chance.uniform(0.01, 2))
        self.kept = {name: files_in(folder) for name, folder in folders.items()}, dict(files)

    def open_agent(self, backend: AgentBackend) -> None:
        self.agent = backend

    def send(self, receiver: int, deliver: Callable[[], object]) -> None:
        self.clock.point("send")
        self.network.send(self.id, receiver, deliver)


OnExit = Callable[[int, Outcome | None], None]


class SimulatedProcess:
    """Stands in for a worker's `Process`: it runs the script, takes signals and ends with an exit code."""

    def __init__(self, threads: Threads, on_exit: OnExit) -> None:
        self.outcome: Outcome | None = None
        self.on_death: list[Callable[[], None]] = []
        self._threads = threads
        self._on_exit = on_exit
        self._terminated = False
        self._on_sigterm: Callable[[], None] | None = None
        self._on_script_end: Callable[[object], None] = lambda code: None

    def run(self, script: Callable[[], None]) -> None:
        def main() -> None:
            self._main = getcurrent()
            try:
                script()
                self._on_script_end(None)
            except Exception as error:
                self.exit(outcome_of(error))
            self._threads.sleep(0.3)  # Python takes a while to end.
            self.die(0)

        self._threads.start_thread("main", main)

    def listen(self, on_sigterm: Callable[[], None], on_script_end: Callable[[object], None]) -> None:
        self._on_sigterm, self._on_script_end = on_sigterm, on_script_end

    def script_line(self) -> None:
        return None

    def record(self, outcome: Outcome) -> bool:
        self._threads.point("line")
        first, self.outcome = self.outcome is None, self.outcome or outcome
        return first

    def exit(self, outcome: Outcome) -> NoReturn:
        if self.record(outcome) or getcurrent() is self._main:
            self.die(exit_code_of(outcome, self._terminated))
        raise GreenletExit

    def terminate(self) -> None:
        self._terminated = True
        if self._on_sigterm:
            self._threads.start_thread("sigterm", self._on_sigterm)
        else:
            self.die(128 + signal.SIGTERM)

    def die(self, code: int) -> None:
        if self._threads.alive:
            self._threads.kill()
            self._on_exit(code, self.outcome)
            for listener in self.on_death:
                listener()


class Frame(NamedTuple):
    """Stands in for a ZeroMQ message."""

    buffer: memoryview


class Outbox(NamedTuple):
    """Stands in for the socket by which the mesh sends to one peer."""

    host: SimulatedHost
    receiver: int

    def send(self, message: memoryview, copy: bool) -> None:
        frame = Frame(memoryview(bytes(message)))
        self.host.send(self.receiver, lambda: self.host.hosts[self.receiver].sockets.deliver(frame))

    def close(self) -> None:
        pass


class SimulatedSockets:
    """Stands in for what `Mesh` uses of ZeroMQ. This is also the socket that it binds."""

    uses_tcp = True

    def __init__(self, host: SimulatedHost) -> None:
        self._host = host
        self._messages: deque[Frame] = deque()
        self._waiting: list[Wait] = []

    def admit(self, tickets: object) -> None:
        pass

    def bind(self, port: int) -> "SimulatedSockets":
        return self

    def connect(self, address: str, port: int, ticket: str) -> Outbox:
        return Outbox(self._host, int(address))

    def deliver(self, frame: Frame) -> None:
        self._messages.append(frame)
        self._host.clock.wake(self._waiting)

    def poll(self, milliseconds: int) -> bool:
        if milliseconds and not self._messages:
            self._host.clock.wait(self._waiting, POLL_SECONDS)
        return bool(self._messages)

    def recv(self, flags: int, copy: bool) -> Frame:
        if not self._messages:
            raise zmq.Again
        return self._messages.popleft()


class SimulatedRpcServer:
    """Like `RpcServer`, it sends a question once, and keeps those that cannot be answered yet."""

    def __init__(self, host: SimulatedHost, answer: Answerer) -> None:
        self._host = host
        self._answer = answer
        self._fresh: deque[tuple[int, str, Callable[[bytearray], None]]] = deque()
        self._postponed: list[tuple[int, str, Callable[[bytearray], None]]] = []
        self._refreshed = False
        self._serving: list[Wait] = []
        self._asking: list[Wait] = []
        host.clock.start_thread("rpc", self._serve)

    def refresh(self) -> None:
        self._refreshed = True
        self._host.clock.wake(self._serving)
        self._host.clock.wake(self._asking)

    def ask(
        self, peers: Sequence[Peer], question: Tree, check: Callable[[], None], on_data: Callable[[], None]
    ) -> list[Tree]:
        answers: dict[int, bytearray] = {}

        def hear(peer: int, answer: bytearray) -> None:
            answers.setdefault(peer, answer)
            self._host.clock.wake(self._asking)

        for peer in peers:
            if rpc_server := self._host.hosts[peer.id].rpc_server:
                asked = self._host.id, json.dumps(question), functools.partial(hear, peer.id)
                self._host.send(peer.id, functools.partial(rpc_server._take, asked))
        for peer in peers:
            while peer.id not in answers:
                check()
                if peer.id not in answers:
                    self._host.clock.wait(self._asking, POLL_SECONDS)
            on_data()
        return [codec.from_bytes(answers[peer.id]) for peer in peers]

    def _take(self, asked: tuple[int, str, Callable[[bytearray], None]]) -> None:
        self._fresh.append(asked)
        self._host.clock.wake(self._serving)

    def _serve(self) -> None:
        while True:
            if self._refreshed:
                self._fresh.extend(self._postponed)
                self._refreshed, self._postponed = False, []
            if not self._fresh:
                self._host.clock.wait(self._serving, None)
                continue
            asker, question, reply = asked = self._fresh.popleft()
            if (answer := self._answer(json.loads(question))) is None:
                self._postponed.append(asked)
            else:
                self._host.send(asker, functools.partial(reply, codec.to_bytes(answer)))


class SimulatedAgentClient:
    """The operator's line to one worker. A request that is late or repeated is still served."""

    def __init__(self, host: SimulatedHost) -> None:
        self._host = host
        self._pending: list[asyncio.Future[bytes]] = []
        host.process.on_death.append(self._reset)

    async def get_report(self, after: int, wait: float) -> bytes:
        return await self._request(lambda agent: agent.report(after, wait).to_json())

    async def put_desired_state(self, body: str) -> None:
        await self._request(lambda agent: agent.accept(DesiredState.model_validate_json(body)) or "")

    async def probe(self) -> None:
        await self._request(lambda agent: "")

    async def close(self) -> None:
        pass

    async def _request(self, serve: Callable[[AgentBackend], str]) -> bytes:
        host, answer = self._host, asyncio.get_running_loop().create_future()

        def arrive() -> None:
            if (agent := host.agent) and host.clock.alive:
                host.clock.start_thread("agent", lambda: host.send(OPERATOR, _settle(answer, serve(agent).encode())))
            else:
                host.network.send(host.id, OPERATOR, _settle(answer, ConnectionRefusedError()))

        self._pending.append(answer)
        host.network.send(OPERATOR, host.id, arrive)
        try:
            if isinstance(result := await answer, OSError):
                raise result
            return result
        finally:
            self._pending.remove(answer)

    def _reset(self) -> None:
        for answer in self._pending:
            self._host.network.send(self._host.id, OPERATOR, _settle(answer, ConnectionResetError()))


def _settle(future: asyncio.Future, result: bytes | OSError) -> Callable[[], object]:
    return lambda: future.done() or future.set_result(result)
