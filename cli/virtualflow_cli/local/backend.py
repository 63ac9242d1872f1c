"""Carries out the control loop's decisions on one machine."""

import contextlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from virtualflow_api.history import Entry, to_lines
from virtualflow_api.job import Job, trainer_container
from virtualflow_api.messages import CONFIG_VARIABLE, KEY_VARIABLE, Storage, WorkerConfig
from virtualflow_api.status import JobStatus
from virtualflow_cli.local.folder import JobFolder
from virtualflow_cli.local.processes import (
    ABANDONED_SECONDS,
    ProcessRecord,
    WorkerProcess,
    make_address,
    node_of,
    outcome_path,
)
from virtualflow_cli.local.warm.client import WarmStarts
from virtualflow_operator.control.backend import Conflict, Refused
from virtualflow_operator.control.storage import storage_under
from virtualflow_operator.reconcile.decision import Event
from virtualflow_operator.reconcile.view import Keeper, NetworkTrust, Obstacle, Placement, Worker

EngineName = Literal["tensorflow", "zeromq"]


class LocalBackend:
    """The control loop's `Backend` for a local job, whose workers are processes and whose status is in a file."""

    def __init__(self, folder: JobFolder, key: str, engine: EngineName, on_event: Callable[[Event], None]) -> None:
        self.processes = {process.record.id: process for process in WorkerProcess.adopt_all(folder)}
        self._folder = folder
        self._key = key
        self._engine = engine
        self._on_event = on_event
        self._last_read: tuple[bytes, Job] | None = None
        self._warm = WarmStarts()

    async def read_job(self) -> Job:
        """Parses the job only if it has changed. So callers share the result, and must leave it as it is."""
        data = self._folder.store.read_bytes()
        if not self._last_read or self._last_read[0] != data:
            self._last_read = data, self._folder.store.read()
        return self._last_read[1]

    async def list_workers(self, job: Job) -> list[Worker]:
        return [process.observe() for process in self.processes.values()]

    def network(self, job: Job) -> NetworkTrust:
        return NetworkTrust()  # NCCL listens on loopback alone.

    async def start_keeper(self, job: Job) -> Keeper:
        return Keeper()  # No worker asks for one, since a local job always has storage.

    async def write_status(self, job: Job, status: JobStatus) -> None:
        with self._folder.locks.editing():
            if (await self.read_job()).metadata.resource_version != job.metadata.resource_version:
                raise Conflict
            self._folder.store.write(job.model_copy(update={"status": status}, deep=True))

    async def create_worker(self, job: Job, worker: int, placement: Placement) -> None:
        try:
            with contextlib.ExitStack() as undo:
                address = make_address()
                undo.callback(shutil.rmtree, address)
                self.processes[worker] = await self._start(job, worker, placement, address)
                undo.pop_all()
        except OSError as error:
            raise Refused(Obstacle("CannotStart", f"The command cannot be started: {error}")) from None

    async def _start(self, job: Job, worker: int, placement: Placement, address: str) -> WorkerProcess:
        config = WorkerConfig(
            id=worker,
            virtual_nodes=job.spec.virtual_nodes,
            global_batch_size=job.spec.global_batch_size,
            engine=self._engine,
            given_gpu=bool(os.environ.get("CUDA_VISIBLE_DEVICES")),
            listen=address,
            storage=self._storage(job),
            history=str(self._folder.history),
            outcome_path=str(outcome_path(address)),
            abandoned_seconds=ABANDONED_SECONDS,
            audit_steps=job.spec.audit.every_steps if job.spec.audit else None,
        )
        gpu = self._least_used_gpu(job.status.wrong_nodes)
        environment = {
            CONFIG_VARIABLE: config.to_json(),
            KEY_VARIABLE: self._key,
            **({"CUDA_VISIBLE_DEVICES": gpu} if gpu else {}),
        }
        template, group = job.spec.template_hash, placement.group
        record = ProcessRecord(id=worker, pid=0, started=0, template=template, address=address, gpu=gpu, group=group)
        container = trainer_container(job.spec.template)
        return await WorkerProcess.start(self._folder, record, container, environment, self._warm)

    async def remove_worker(self, job: Job, worker: int) -> None:
        self.processes.pop(worker).remove()

    async def mark_ready(self, job: Job, worker: int, ready: bool) -> None:
        """Does nothing, since readiness only guards against eviction and nothing evicts a process."""

    async def read_output(self, job: Job, worker: int) -> str:
        return ""  # A worker's log stays in the folder, so the status need not keep it.

    def keep_log(self, job: Job, worker: int) -> None:
        """Does nothing, since the log is in the job's folder already."""

    async def emit(self, job: Job, event: Event) -> None:
        self._on_event(event)

    def record(self, entries: list[Entry]) -> None:
        with contextlib.suppress(OSError), (self._folder.history / "job.jsonl").open("ab") as file:
            file.write(to_lines(entries))

    async def delete_job(self, job: Job) -> None:
        """Does nothing, since only its user deletes a local job's folder."""

    def remove_all(self) -> None:
        while self.processes:
            self.processes.popitem()[1].remove()
        self._warm.close()

    def _storage(self, job: Job) -> Storage:
        assert job.spec.checkpoint and job.spec.checkpoint.uri
        storage = storage_under(job.spec.checkpoint.uri, job)
        if job.spec.checkpoint.uri == str(self._folder.path):
            return storage.model_copy(update={"folder": str(self._folder.path), "earlier": None})
        return storage

    def _least_used_gpu(self, wrong: set[str]) -> str | None:
        """Returns the GPU with the fewest workers among those that no audit has caught, or None without GPUs."""
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        found = [str(index) for index, _ in enumerate(Path("/dev").glob("nvidia[0-9]*"))]
        used = [process.record.gpu for process in self.processes.values()]
        gpus = found if visible is None else visible.split(",")
        if gpus and not (gpus := [gpu for gpu in gpus if node_of(gpu) not in wrong]):
            raise Refused(Obstacle("NoGpu", "Audits have caught every GPU computing wrongly. Use another --dir."))
        return min(gpus, key=used.count, default=None)
