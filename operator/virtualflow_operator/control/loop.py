"""One job's control loop, which observes, decides, stores the decision, and then acts on it."""

import asyncio
import contextlib
import dataclasses
import logging
from collections.abc import Awaitable, Callable, Sequence
from datetime import UTC, datetime
from functools import partial

from virtualflow_api.job import Job
from virtualflow_api.messages import DesiredState
from virtualflow_api.status import MAX_OUTPUTS, JobStatus, LastOutput, Phase
from virtualflow_operator.control.agent_client import AgentClient
from virtualflow_operator.control.agents import AgentLink
from virtualflow_operator.control.backend import Backend, Conflict, PoolSeat, Refused
from virtualflow_operator.control.poll_budget import PollBudget
from virtualflow_operator.reconcile.decision import Decision
from virtualflow_operator.reconcile.job import reconcile
from virtualflow_operator.reconcile.view import Keeper, Obstacle, View, Worker

log = logging.getLogger(__name__)

RESYNC_SECONDS = 60.0
MAX_BACKOFF_SECONDS = 10.0
REMINDER_SECONDS = 300.0
CHORE_SECONDS = 0.25
"""Removals and marks that take longer than this are left to the next round."""
REST_SECONDS_PER_WORKER = 5e-5
PROGRESS_FIELDS = ("step", "metrics", "examples_per_second", "seconds_left", "history")


class JobLoop:
    """Reconciles one job, one pass at a time.

    Call `wake` when the job or a worker may have changed. `run` returns once the job is gone.
    """

    def __init__(
        self,
        backend: Backend,
        budget: PollBudget,
        connect: Callable[[str], AgentClient],
        seat: PoolSeat | None = None,
        *,
        now: Callable[[], datetime] = lambda: datetime.now(UTC),
    ) -> None:
        self._backend = backend
        self._seat = seat
        self._connect = connect
        self._now = now
        self._budget = budget
        self._woken = asyncio.Event()
        self._links: dict[int, AgentLink] = {}
        self._refusal: Obstacle | None = None
        self._desired = ""
        self._written = self._decided = 0.0
        self._turn: float | None = None
        self._nudge: asyncio.TimerHandle | None = None
        self._logged: dict[type[Exception], float] = {}

    def wake(self) -> None:
        self._woken.set()

    def _hear(self, urgent: bool) -> None:
        """Wakes the loop for a worker's report. Mere progress waits, since one reconcile serves for all workers."""
        if urgent:
            self.wake()
        elif self._nudge is None:
            delay = self._decided + self._budget.progress_seconds / 2 * self._budget.slowdown - _seconds()
            self._nudge = asyncio.get_running_loop().call_later(max(0, delay), self.wake)

    async def run(self) -> None:
        backoff = 0.0
        try:
            while True:
                self._woken.clear()
                try:
                    job = await self._backend.read_job()
                    if job is None:
                        return
                    delay, backoff = await self._reconcile(job), 0.0
                except Exception as error:
                    backoff = min(MAX_BACKOFF_SECONDS, 2 * backoff or 0.05)
                    if not isinstance(error, Conflict):
                        self._log_failure(error)
                    await asyncio.sleep(backoff)
                    continue
                # A large job's workers answer one by one, and a reconcile for each would be quadratic.
                await asyncio.sleep(REST_SECONDS_PER_WORKER * len(self._links))
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(delay):  # Python 3.11's `wait_for` can swallow a cancellation.
                        await self._woken.wait()
        finally:
            await self._close_links()

    def _log_failure(self, error: Exception) -> None:
        """A kind of error gets one traceback, and then a line now and then for as long as it recurs."""
        last = self._logged.get(type(error))
        if last is None:
            log.warning("reconcile failed, and is tried again", exc_info=error)
        elif _seconds() - last >= REMINDER_SECONDS:
            log.warning("reconcile failed again: %r", error)
        else:
            return
        self._logged[type(error)] = _seconds()

    async def _close_links(self) -> None:
        closing = asyncio.gather(*(link.close() for link in self._links.values()))
        try:
            await asyncio.shield(closing)  # A task that is cancelled before its first turn never runs.
        finally:
            await closing

    async def _reconcile(self, job: Job) -> float:
        """Makes one pass, and returns the seconds after which the next is due in any case."""
        workers = await self._contact(job, await self._backend.list_workers(job))
        has_results = job.spec.keep_results and any(w.contact.report and w.contact.report.has_results for w in workers)
        decision = self._decide(job, workers, await self._backend.start_keeper(job) if has_results else None)
        if decision.keep_output:
            await self._keep_outputs(job, decision)
        await self._store(job, decision)
        self._refusal = None
        for worker in decision.keep_output if decision.status.phase != Phase.SUCCEEDED else ():
            self._backend.keep_log(job, worker)
        if decision.history:
            self._backend.record(decision.history)
        if not await self._signal(job, decision):
            decision.wake_in(0.25)
        for event in decision.events:
            await self._backend.emit(job, event)
        chores = [partial(self._backend.mark_ready, job, *mark) for mark in decision.mark_ready.items()]
        if not await _do_for_a_while([partial(self._backend.remove_worker, job, w) for w in decision.remove] + chores):
            decision.wake_in(0)
        try:
            for worker, placement in decision.create.items():
                await self._backend.create_worker(_with_latest_error(job, decision), worker, placement)
        except Refused as refused:
            self._refusal = dataclasses.replace(refused.obstacle, group=placement.group)
        if decision.delete_job:
            await self._backend.delete_job(job)
        if decision.create:
            return 0
        return RESYNC_SECONDS if decision.wake_seconds is None else min(RESYNC_SECONDS, decision.wake_seconds)

    def _decide(self, job: Job, workers: list[Worker], keeper: Keeper | None) -> Decision:
        if self._nudge:
            self._nudge.cancel()
        self._nudge, self._decided = None, _seconds()
        share = self._seat.share(job) if self._seat else None
        granted = share.workers(job.spec.replicas) if share else job.spec.replicas
        view = View(workers, self._refusal, share, self._backend.network(job), keeper)
        decision = reconcile(job, granted, view, self._now())
        if self._seat and decision.create:
            self._seat.reserve(job, len(decision.create))
        return decision

    async def _contact(self, job: Job, workers: list[Worker]) -> list[Worker]:
        """Keeps a link to each running worker, and returns the workers with what their links know."""
        running = {w.id: w.address for w in workers if w.address and not w.exit and not job.status.finished}
        for gone in self._links.keys() - running.keys():
            await self._links.pop(gone).close()
        poll_seconds = min(self._budget.poll_seconds, job.spec.silence_seconds / 4)
        for new in running.keys() - self._links.keys():
            client = self._connect(running[new])
            self._links[new] = AgentLink(new, client, poll_seconds, self._budget, self._hear)
        for link in self._links.values() if self._backend.network(job).checks_isolation else ():
            if link.contact.report and link.contact.report.offers_nccl:
                link.check_isolation()
        links = ((worker, self._links.get(worker.id)) for worker in workers)
        return [
            dataclasses.replace(w, contact=link.contact, isolated=link.isolated) if link else w for w, link in links
        ]

    async def _keep_outputs(self, job: Job, decision: Decision) -> None:
        workers, status = decision.keep_output[:MAX_OUTPUTS], decision.status
        texts = await asyncio.gather(*(self._backend.read_output(job, worker) for worker in workers))
        new = [LastOutput(name=job.worker_name(w), text=text) for w, text in zip(workers, texts, strict=True) if text]
        status.last_outputs = [*(status.last_outputs or []), *new][-MAX_OUTPUTS:] or None

    async def _store(self, job: Job, decision: Decision) -> None:
        if decision.status == job.status:
            self._turn = None
            return
        if _same_but_for_progress(decision.status, job.status) and (early := self._until_progress_is_due()) > 0:
            decision.wake_in(early)
            return
        self._turn = None
        await self._backend.write_status(job, decision.status)
        self._written = _seconds()

    def _until_progress_is_due(self) -> float:
        if (early := self._written + self._budget.progress_seconds - _seconds()) > 0:
            return early
        self._turn = self._turn or self._budget.take_turn(_seconds())
        return self._turn - _seconds()

    async def _signal(self, job: Job, decision: Decision) -> bool:
        """Sends the stored membership to every agent that answers. Returns whether all of them have it."""
        status, ledger = decision.status, decision.status.ledger
        # A worker looks only for its own id in the rest, so a change of that need not go to all.
        common = DesiredState(
            membership=status.membership,
            tie_break=status.dispute and status.dispute.tie_break,
            vanished=decision.vanished,
            keeper=decision.keeper,
            keeps_results=job.spec.keep_results,
        )
        full = common.model_copy(update={"acting_chief": ledger.acting_chief, "dismissed": ledger.retired}).to_json()
        named = {ledger.acting_chief, *ledger.retired}
        if (plain := common.to_json()) != self._desired:
            self._desired = plain  # Each link can then compare by identity, at no cost.
        newcomers: list[tuple[AgentLink, str]] = []
        veterans: list[tuple[AgentLink, str]] = []
        for worker, link in self._links.items():
            desired = full if worker in named else self._desired
            if (report := link.contact.report) and not link.contact.silent_seconds and link.delivered != desired:
                (veterans if report.formed else newcomers).append((link, desired))
        # Newcomers are told first. If the operator stops here, no group is left waiting for one that was not told.
        delivered = True
        for links in (newcomers, veterans):
            delivered &= all(await asyncio.gather(*(link.send(desired) for link, desired in links)))
        return delivered


async def _do_for_a_while(chores: Sequence[Callable[[], Awaitable[None]]]) -> bool:
    """Does chores until `CHORE_SECONDS` have passed, and returns whether all are done."""
    until = _seconds() + CHORE_SECONDS
    for done, chore in enumerate(chores, 1):
        await chore()
        if _seconds() > until:
            return done == len(chores)
    return True


def _seconds() -> float:
    return asyncio.get_running_loop().time()


def _with_latest_error(job: Job, decision: Decision) -> Job:
    """Returns the job with the error that this pass has recorded, so that a replacement avoids its node."""
    ledger = job.status.ledger.model_copy(update={"repeated_error": decision.status.ledger.repeated_error})
    return job.model_copy(update={"status": job.status.model_copy(update={"ledger": ledger})})


def _same_but_for_progress(new: JobStatus, old: JobStatus) -> bool:
    return _without_progress(new) == _without_progress(old)


def _without_progress(status: JobStatus) -> JobStatus:
    changes: dict[str, object] = dict.fromkeys(PROGRESS_FIELDS)
    changes["ledger"] = status.ledger.model_copy(update={"furthest_step": 0})
    for name in ("workers", "other_workers"):
        changes[name] = [worker.model_copy(update={"speed": None}) for worker in getattr(status, name)]
    return status.model_copy(update=changes)
