"""The machine that a worker runs on: its clock, its process and its network."""

import contextlib
import io
from collections.abc import Mapping
from pathlib import Path

from virtualflow import keeper
from virtualflow.core.comm.rpc_server import Allocator, Answerer, RpcServer
from virtualflow.core.comm.sockets import MeshSockets, RpcSockets
from virtualflow.core.host.agent import Agent, AgentBackend
from virtualflow.core.host.clock import Clock
from virtualflow.core.host.output_folders import private_output, unstored_output
from virtualflow.core.host.process import Process
from virtualflow.core.protocol import fingerprint
from virtualflow_api.messages import Port, WorkerConfig
from virtualflow_api.open_files import raise_open_file_limit


class Host:
    """A worker's only way to the outside. The simulation replaces this and the job's storage, and nothing else."""

    def __init__(self, config: WorkerConfig, key: str) -> None:
        self.clock = Clock()
        self.process = Process(config.outcome_path)
        self.process.catch_exceptions()
        self.open_files = raise_open_file_limit()
        """How many files and sockets this process may have open."""
        self.sockets = RpcSockets(config.listen, key)
        self._script = fingerprint.of_script()
        self._listen = config.listen
        self._key = key
        self._output_link = config.output_link

    @property
    def script(self) -> dict[str, str]:
        """The fingerprint of the script, its arguments, and those of its own modules that it has imported by now."""
        return self._script | fingerprint.of_modules()

    def open_rpc_server(self, answer: Answerer, allocate: Allocator) -> RpcServer:
        return RpcServer(self.sockets, answer, allocate)

    def mesh_sockets(self, listen: str) -> MeshSockets:
        return MeshSockets(listen)

    def make_output_folder(self, has_storage: bool) -> Path:
        """Makes `vf.output_dir()` for a worker that does not have it on the job's volume."""
        path = private_output() if has_storage else unstored_output()
        if self._output_link:
            with contextlib.suppress(OSError):
                Path(self._output_link).symlink_to(path)
        return path

    def send_to_keeper(self, address: str, folders: Mapping[str, Path], files: Mapping[str, io.BytesIO]) -> None:
        keeper.send(address, self._key, folders, files)

    def open_agent(self, backend: AgentBackend) -> None:
        Agent(self._listen, Port.AGENT, self._key, backend)
