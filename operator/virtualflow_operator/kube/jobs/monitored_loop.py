"""A job's control loop, with what a cluster adds: metrics, a report of lasting errors, and the Lease's fence."""

import functools
import time
from collections.abc import Callable
from functools import partial

from virtualflow_api import tls
from virtualflow_api.job import Job
from virtualflow_operator.control.agent_client import HttpAgentClient
from virtualflow_operator.control.backend import Conflict, PoolSeat
from virtualflow_operator.control.loop import JobLoop
from virtualflow_operator.control.poll_budget import PollBudget
from virtualflow_operator.kube.jobs.backend import KubeBackend
from virtualflow_operator.kube.metrics import series
from virtualflow_operator.reconcile.decision import Decision

ERRORS_BEFORE_STALL = 5


class MonitoredLoop(JobLoop):
    """A loop that shows when it hangs, and tells the job's owner when it keeps failing."""

    def __init__(
        self, backend: KubeBackend, key: str, budget: PollBudget, seat: PoolSeat | None, fence: Callable[[], None]
    ) -> None:
        context = functools.cache(partial(tls.client_context, key))  # A job that has no workers needs none.
        super().__init__(backend, budget, lambda address: HttpAgentClient(address, context()), seat)
        self._fence = fence
        self.busy_since: float | None = None
        """The monotonic time at which the current reconcile began, or None between reconciles."""
        self._stored = backend.stored
        self._crash_logs = backend.crash_logs
        self._errors = 0

    async def run(self) -> None:
        try:
            await super().run()
        finally:
            self._crash_logs.stop()

    async def _reconcile(self, job: Job) -> float:
        self.busy_since = time.monotonic()
        try:
            with series.RECONCILE_SECONDS.time():
                delay = await super()._reconcile(job)
        except Conflict:
            raise
        except Exception as error:
            self._errors += 1
            series.RECONCILE_ERRORS.inc()
            if self._errors >= ERRORS_BEFORE_STALL:
                await self._stored.report_stall("ReconcileError", f"The operator keeps failing on this job: {error}")
            raise
        finally:
            self.busy_since = None
        self._errors = 0
        await self._stored.clear_stall()
        return delay

    async def _signal(self, job: Job, decision: Decision) -> bool:
        self._fence()
        return await super()._signal(job, decision)
