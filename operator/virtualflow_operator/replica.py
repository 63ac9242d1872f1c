"""One process of the operator: what kopf starts, probes and stops."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tenacity

from virtualflow_operator.kube.caches import Caches
from virtualflow_operator.kube.client import JOBS, POOLS, RESOURCE_CLAIMS, Client, Rejected, Unavailable
from virtualflow_operator.kube.lease import Leadership
from virtualflow_operator.kube.metrics import series
from virtualflow_operator.kube.metrics import server as metrics_server
from virtualflow_operator.kube.settings import OperatorSettings
from virtualflow_operator.kube.supervisor import Supervisor

log = logging.getLogger(__name__)

DISCOVERY_SECONDS = 15.0
RETRY_SECONDS = 2.0


@dataclass
class Replica:
    """A replica of the operator. Only the leader acts, but all watch, so that a takeover waits for just one listing."""

    configuration: Any
    key: bytes
    namespaces: list[str]
    settings: OperatorSettings
    leadership: Leadership | None = None
    metrics_address: str | None = None
    metrics_certificate: Path | None = None

    def __post_init__(self) -> None:
        self.stop_flag = asyncio.Event()
        self.restart_reason: str | None = None
        """Why the replica has set `stop_flag` itself, if it has."""
        self._tasks: list[asyncio.Task[None]] = []
        self._stack = contextlib.AsyncExitStack()

    async def start(self, watch_all_pods: Callable[[bool], None]) -> None:
        """Starts the replica without waiting for the Lease, because kopf watches nothing until this has returned."""
        leadership, stack = self.leadership, self._stack
        if leadership:
            stack.push_async_callback(leadership.release)
        fence = leadership.fence if leadership else lambda: None
        client = await stack.enter_async_context(contextlib.aclosing(Client(self.configuration, fence)))
        self._unfenced = await stack.enter_async_context(contextlib.aclosing(Client(self.configuration)))
        self.caches = Caches(client, watch_all_pods)
        self._supervisor = Supervisor(self.caches, self.key, self.namespaces, self.settings, fence)
        stack.push_async_callback(self._supervisor.stop)
        series.LEADER.set_function(lambda: not leadership or leadership.is_held)
        if self.metrics_address:
            registry = series.build_registry(self._supervisor.collector)
            await stack.enter_async_context(
                metrics_server.serving(self.metrics_address, registry, self.metrics_certificate, self._unfenced)
            )
        self._restart_after(self._until_kinds_change(await self._served_kinds()))
        if leadership:
            self._restart_after(self._lead(leadership))
        else:
            self._supervisor.start()

    async def stop(self) -> None:
        """Stops all work, and only then gives up the Lease."""
        self.stop_flag.set()  # Otherwise kopf waits five seconds for its task that awaits the flag.
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._stack.aclose()

    def fault(self) -> str | None:
        return self._supervisor.fault()

    def _restart_after(self, work: Coroutine[None, None, str]) -> None:
        """Runs `work` in the background, and stops the replica with the reason that it returns."""

        async def run() -> None:
            try:
                self.restart_reason = await work
            except Exception as error:
                log.exception("a task of the operator has crashed")
                self.restart_reason = repr(error)
            self.stop_flag.set()

        self._tasks.append(asyncio.create_task(run()))

    async def _lead(self, leadership: Leadership) -> str:
        await leadership.acquire()
        self._supervisor.start()
        await leadership.keep()
        return "the Lease is lost"

    async def _until_kinds_change(self, served: set[str]) -> str:
        """Returns when a CRD comes or goes. kopf looks kinds up only once, so it would never watch a new one."""
        while (now := await self._served_kinds()) == served:
            await asyncio.sleep(DISCOVERY_SECONDS)
        return f"the API server has begun or ceased to serve {', '.join(sorted(now ^ served))}"

    @tenacity.retry(
        retry=tenacity.retry_if_exception_type((Rejected, Unavailable)),
        wait=tenacity.wait_fixed(RETRY_SECONDS),
    )
    async def _served_kinds(self) -> set[str]:
        kinds = [JOBS] if self.namespaces else [JOBS, POOLS, RESOURCE_CLAIMS]
        try:
            groups = [await self._unfenced.find(root) or {} for root in {kind.root for kind in kinds}]
        except (Rejected, Unavailable) as error:
            log.warning("cannot ask the API server which kinds it serves: %s", error)
            raise
        return {each["name"] for group in groups for each in group.get("resources", [])} & {k.plural for k in kinds}
