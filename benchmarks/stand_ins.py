"""Plays the kubelet and the trainer for the operator: each pod gets a loopback address, and an agent answers there."""

import asyncio
import contextlib
import ipaddress
import time
from functools import cache, lru_cache

from aiohttp import web

from benchmarks.events import events
from virtualflow_api import tls
from virtualflow_api.job import JOB_LABEL, TRAINER
from virtualflow_api.messages import DesiredState, Formed, Outcome, Port, Progress, Report, State, StepTiming, Verdict
from virtualflow_operator.control.credentials import job_key
from virtualflow_operator.kube.client import PODS, Client, Object, Rejected
from virtualflow_operator.kube.ownership import JOB_UID_LABEL, WORKER_LABEL

FIRST_ADDRESS = ipaddress.ip_address("127.64.0.1")
STEP_SECONDS = 0.1


class StandIns:
    """Watches a namespace, and starts a pretended worker for each new pod."""

    def __init__(self, client: Client, kubeconfig: str, namespace: str, key: bytes) -> None:
        self.context_of = cache(lambda job_uid: tls.server_context(job_key(key, job_uid)))
        self.client, self.namespace = client, namespace
        self._expected: dict[tuple[str, int | None], asyncio.Future[float]] = {}
        self._known: set[str] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._trained, self._training_since = 0.0, None
        self._tasks.add(asyncio.create_task(self._follow(kubeconfig)))

    def train(self, training: bool) -> None:
        """Starts or stops the pretended training. While it runs, every report shows progress."""
        self._trained, self._training_since = self._seconds(), time.monotonic() if training else None

    def expect(self, job: str, members: int | None) -> asyncio.Future[float]:
        """Returns a future for the time when a worker of the job is next sent a membership of that size.

        If `members` is None, it is the time when the job next gets a pod.
        """
        return self._expected.setdefault((job, members), asyncio.get_running_loop().create_future())

    def notice(self, job: str, members: int | None) -> None:
        if future := self._expected.pop((job, members), None):
            future.set_result(time.monotonic())

    @property
    def step(self) -> int:
        return int(self._seconds() / STEP_SECONDS)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _seconds(self) -> float:
        return self._trained + (time.monotonic() - self._training_since if self._training_since else 0)

    async def _follow(self, kubeconfig: str) -> None:
        async for event in events(kubeconfig, self.namespace, PODS.plural):
            self._see(event["object"])

    def _see(self, pod: Object) -> None:
        if pod["metadata"]["uid"] not in self._known:
            worker = Worker(self, pod["metadata"], str(FIRST_ADDRESS + len(self._known)))
            self._known.add(pod["metadata"]["uid"])
            self.notice(worker.job, None)
            self._tasks.add(asyncio.create_task(worker.live()))


class Worker:
    """Pretends to be a worker that is ready at once, joins any group that names it, and exits when dismissed."""

    def __init__(self, world: StandIns, metadata: Object, address: str) -> None:
        self.job = metadata["labels"][JOB_LABEL]
        self._world, self._name, self._address = world, metadata["name"], address
        self._context = world.context_of(metadata["labels"][JOB_UID_LABEL])
        self._report = Report(id=int(metadata["labels"][WORKER_LABEL]), revision=1, state=State.READY)
        self._changed, self._dismissed = asyncio.Event(), asyncio.Event()

    async def live(self) -> None:
        agent = web.Server(self._answer, access_log=None)
        listener = await asyncio.get_running_loop().create_server(agent, self._address, Port.AGENT, ssl=self._context)
        with contextlib.closing(listener):
            await self._tell_api("Running", {"running": {}})
            await self._dismissed.wait()
        await agent.shutdown(0.1)
        ended = {"exitCode": 0, "message": Outcome(verdict=Verdict.LEFT).to_json()}
        await self._tell_api("Succeeded", {"running": None, "terminated": ended})

    async def _tell_api(self, phase: str, state: Object) -> None:
        container = {"name": TRAINER, "image": "none", "imageID": "", "ready": False, "restartCount": 0, "state": state}
        status = {"phase": phase, "podIP": self._address, "containerStatuses": [container]}
        path = f"{PODS.path(self._world.namespace, self._name)}/status"
        try:
            await self._world.client.request("PATCH", path, {"status": status}, "application/merge-patch+json")
        except Rejected as error:
            if error.code != 404:
                raise

    async def _answer(self, request: web.BaseRequest) -> web.Response:
        if request.method == "PUT":
            self._obey(*_parse(await request.read()))
            return web.Response(text="{}")
        if self._report.revision <= int(request.query["after"]):
            self._changed.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(float(request.query["wait"])):
                    await self._changed.wait()
        report, step = self._report, self._world.step
        if (formed := report.formed) and step > report.progress.step:
            report.iterations = step - formed.step
            report.progress = Progress(step=step, total_steps=10**6, metrics={"loss": 1 / step}, examples_per_second=9)
            seconds = {"compute_seconds": 0.8 * STEP_SECONDS, "exchange_seconds": 0.01, "step_seconds": STEP_SECONDS}
            report.step_timing = StepTiming(number=formed.number, virtual_nodes=formed.virtual_nodes, **seconds)
        return web.Response(text=report.to_json())

    def _obey(self, desired: DesiredState, members: set[int]) -> None:
        report, membership = self._report, desired.membership
        if membership.number > report.seen:
            self._world.notice(self.job, len(membership.members))
            report.seen = membership.number
            if report.id in members:
                pause = 0.1 if report.formed else None
                report.formed = Formed(number=report.seen, step=self._world.step, virtual_nodes=2, pause_seconds=pause)
                report.state, report.revision = State.JOINED, report.revision + 1
                self._changed.set()
        if report.id in desired.dismissed:
            self._dismissed.set()


@lru_cache(maxsize=8)
def _parse(text: bytes) -> tuple[DesiredState, set[int]]:
    """Parses a desired state once for all workers. In a real job, each would have its own processor for that."""
    desired = DesiredState.model_validate_json(text)
    return desired, set(desired.membership.member_ids)
