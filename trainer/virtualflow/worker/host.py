"""The machine that a worker runs on: its clock, its process and its network."""

from virtualflow.protocol import fingerprint
from virtualflow.worker.agent import Agent, AgentBackend
from virtualflow.worker.board import Allocator, Answerer, Board
from virtualflow.worker.clock import Clock
from virtualflow.worker.process import Process
from virtualflow.worker.sockets import Sockets
from virtualflow_api.messages import Port, WorkerConfig
from virtualflow_api.open_files import raise_open_file_limit


class Host:
    """A simulation replaces this, and the file system behind the job's storage, and nothing else."""

    def __init__(self, config: WorkerConfig, token: str, key: str) -> None:
        self.clock = Clock()
        self.process = Process(config.outcome_path)
        self.process.catch_exceptions()
        self.open_files = raise_open_file_limit()
        """How many files and sockets this process may have open."""
        self.sockets = Sockets(config.listen, key)
        self._script = fingerprint.of_script()
        self._listen = config.listen
        self._token = token

    @property
    def script(self) -> dict[str, str]:
        return self._script | fingerprint.of_modules()

    def open_board(self, answer: Answerer, allocate: Allocator) -> Board:
        return Board(self.sockets, answer, allocate)

    def open_agent(self, backend: AgentBackend) -> None:
        Agent(self._listen, Port.AGENT, self._token, backend)
