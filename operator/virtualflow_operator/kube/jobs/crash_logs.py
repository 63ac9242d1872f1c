"""Saves the whole log of each crashed worker in its job's storage, since a pod's log goes with the pod."""

import asyncio
import contextlib
import time
import zlib
from collections.abc import Callable
from datetime import UTC, datetime
from typing import ClassVar

import tenacity

from virtualflow_api import tls
from virtualflow_api.job import Job, trainer_container
from virtualflow_api.messages import KEPT, Port
from virtualflow_operator.kube.client import PODS, Client, Rejected, Unavailable
from virtualflow_operator.kube.jobs.events import Events
from virtualflow_operator.kube.jobs.isolation import secret_name
from virtualflow_operator.kube.pods.keeper import LOG_WRITER_SECONDS, build_log_writer
from virtualflow_operator.kube.pods.refusals import MAX_MESSAGE
from virtualflow_operator.kube.pods.status import read_worker
from virtualflow_operator.reconcile.decision import Event

READ_SECONDS = 30
SEND_SECONDS = 120
MAX_HELD_BYTES = 128 << 20
"""The most compressed bytes that the logs of all jobs together may take of the operator's memory."""
_PASSING = (Rejected, Unavailable, OSError)
"""After these, a log is sent again. A refusal may pass too, as when a quota is full."""


class WriterEnded(Exception):
    """The pod that writes has ended, as it does in an image that is too old."""


class CrashLogs:
    """Reads one job's logs from their nodes, and hands them to a pod that has the job's storage.

    All of it happens beside the job's loop. The logs are only in memory meanwhile, so a restart loses those.
    """

    _held: ClassVar[dict[tuple[str, int], bytearray]] = {}
    """Each log that is being read or written, by its job's UID and its worker."""

    def __init__(self, client: Client, events: Events, key: str, wake: Callable[[], None]) -> None:
        """`wake` is called when a log has been read, since its pod can then be removed."""
        self._client, self._events, self._key, self._wake = client, events, key, wake
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._reading: set[int] = set()
        self._turn = asyncio.Lock()
        self._writer: str | None = None
        """The path of the pod that writes, while there is one. Workers that crash together share it."""

    def keep(self, job: Job, worker: int) -> None:
        if job.spec.checkpoint and worker not in self._tasks:
            self._reading.add(worker)
            self._tasks[worker] = asyncio.create_task(self._keep(job, worker))

    def needs_pod(self, worker: int) -> bool:
        """Returns whether this worker's log is still being read."""
        return worker in self._reading

    def stop(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    async def _keep(self, job: Job, worker: int) -> None:
        packed = self._held[job.metadata.uid, worker] = bytearray()
        deadline = time.monotonic() + LOG_WRITER_SECONDS / 2
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(_PASSING),
            wait=tenacity.wait_exponential(multiplier=0.25, exp_base=1.3, max=10),
            stop=lambda attempt: time.monotonic() > deadline,
            reraise=True,
        )
        try:
            await self._read(job, worker, packed)
            async with self._turn:
                await retrying(self._send, job, worker, packed)
        except (*_PASSING, WriterEnded) as error:
            message = f"Only the end of {job.worker_name(worker)}'s log is kept: {str(error) or 'a time limit passed'}"
            await self._events.post(Event("LogNotKept", message[:MAX_MESSAGE], warning=True))
        finally:
            del self._held[job.metadata.uid, worker], self._tasks[worker]
        if not self._tasks and (writer := self._writer):
            self._writer = None
            with contextlib.suppress(*_PASSING):  # It ends by itself, and goes with the job.
                await self._client.delete(writer, {})

    async def _read(self, job: Job, worker: int, packed: bytearray) -> None:
        path = f"{PODS.path(job.metadata.namespace, job.worker_name(worker))}/log"
        gzip = zlib.compressobj(1, wbits=31)
        try:
            async with asyncio.timeout(READ_SECONDS):
                async for piece in self._client.stream(path, container=trainer_container(job.spec.template)["name"]):
                    packed += gzip.compress(piece)
                    if sum(map(len, self._held.values())) > MAX_HELD_BYTES:
                        raise OSError("the operator holds too many logs just now")
            packed += gzip.flush()
        finally:
            self._reading.remove(worker)
            self._wake()

    async def _send(self, job: Job, worker: int, packed: bytearray) -> None:
        address = await self._start_writer(job)
        async with asyncio.timeout(SEND_SECONDS):
            answers, stream = await asyncio.open_connection(address, Port.AGENT, ssl=tls.client_context(self._key))
            with contextlib.closing(stream):
                stream.writelines([f"{worker} {len(packed)}\n".encode(), packed])
                if (answer := await answers.read(MAX_MESSAGE)) != KEPT:
                    raise OSError(f"it could not be written. {answer.decode(errors='replace')}")

    async def _start_writer(self, job: Job) -> str:
        """Creates the pod unless there is one, and returns its address. Raises `OSError` while it has none."""
        namespace = job.metadata.namespace
        if not (pod := self._writer and await self._client.find(self._writer)):
            wanted = build_log_writer(job, secret_name(job, self._key))
            pod = await self._client.request("POST", PODS.path(namespace), wanted)
            self._writer = PODS.path(namespace, pod["metadata"]["name"])
        seen = read_worker(0, pod, datetime.now(UTC))
        if seen.exit or not seen.address:
            cause = seen.exit or seen.obstacle
            kind = WriterEnded if seen.exit else OSError
            raise kind(f"the pod {pod['metadata']['name']} does not run. {cause.message if cause else ''}")
        return seen.address
