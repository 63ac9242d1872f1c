"""The operator's link to each worker's agent, which polls for reports and delivers the desired state."""

import asyncio
import contextlib
import dataclasses
import logging
from collections.abc import AsyncIterator, Awaitable, Callable

from pydantic import ValidationError

from virtualflow_api.messages import PROTOCOL, Report, ReportHeader, State
from virtualflow_operator.control.agent_client import AgentClient, BadAnswer, OtherProtocol
from virtualflow_operator.control.poll_budget import PollBudget
from virtualflow_operator.reconcile.view import Contact

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 1.5
TIMEOUT_TURNS = 15
RETRY_SECONDS = 0.25
MAX_RETRY_SECONDS = 2.0
KNOCK_SECONDS = 2.0
"""This wait, plus the usual timeout, lets the kernel send three requests for a connection."""
CHECK_AGAIN_SECONDS = 20.0


class AgentLink:
    """Long-polls one agent until it is closed.

    It calls `tell` whenever `contact` changes: with True if the change is urgent, and with False for mere progress.
    """

    def __init__(
        self, worker: int, client: AgentClient, poll_seconds: float, budget: PollBudget, tell: Callable[[bool], None]
    ) -> None:
        self.contact = Contact()
        self.delivered: str | None = None
        self.isolated: bool | None = None
        """Whether the job's NetworkPolicy is seen to be enforced for this worker, or None until that is checked."""
        self._worker = worker
        self._poll_seconds = poll_seconds
        self._budget = budget
        self._tell = tell
        self._client = client
        self._polling = asyncio.create_task(self._poll())
        self._checking: asyncio.Task[None] | None = None
        budget.links += 1

    def check_isolation(self) -> None:
        """Keeps `isolated` up to date from now on. The worker must have answered, so that its ports are open."""
        self._checking = self._checking or asyncio.create_task(self._check_isolation())

    async def send(self, desired: str) -> bool:
        """Takes a `DesiredState` as JSON, and returns whether the agent has it."""
        if self.delivered != desired:
            try:
                async with _timeout_after(0):
                    await self._client.put_desired_state(desired)
            except (OSError, BadAnswer) as error:
                log.debug("worker %d did not take the desired state: %r", self._worker, error)
                return False
            self.delivered = desired
        return True

    async def close(self) -> None:
        self._budget.links -= 1
        tasks = [task for task in (self._polling, self._checking) if task]
        for task in tasks:
            task.cancel()
        try:
            await asyncio.wait(tasks)
        finally:  # Its loop has let go of this link, so a cancellation here would leave the client open for good.
            await self._client.close()

    async def _poll(self) -> None:
        clock = asyncio.get_running_loop().time
        while True:
            started, before = clock(), self.contact
            try:
                self.contact = await self._ask()
                # An agent that answers at once must not be able to spin the operator.
                pause = 0.02 if self.contact.report else self._poll_seconds * self._budget.slowdown
            except (OSError, BadAnswer) as error:
                level = logging.WARNING if isinstance(error, BadAnswer) and not before.silent_seconds else logging.DEBUG
                log.log(level, "worker %d gave no report: %r", self._worker, error)
                refused = isinstance(error, ConnectionRefusedError)
                # The cap keeps a long poll or a stall of the operator from being held against the worker.
                spent = min(clock() - started, self._poll_seconds + TIMEOUT_SECONDS)
                pause = min(MAX_RETRY_SECONDS, max(RETRY_SECONDS, before.silent_seconds / 20))
                pause = pause * self._budget.slowdown if before.silent_seconds else 0.02
                silent = before.silent_seconds + spent + pause
                contact = dataclasses.replace(before, silent_seconds=silent, refused=refused)
                self.contact = await self._probe(contact) if isinstance(error, TimeoutError) else contact
            if self.contact != before:
                self._tell(not _only_progress(before, self.contact))
            await asyncio.sleep(pause)

    async def _probe(self, contact: Contact) -> Contact:
        """Tells a busy worker from a frozen one."""
        try:
            async with _timeout_after(0):
                await self._client.probe()
            return dataclasses.replace(contact, busy_seconds=contact.silent_seconds)
        except OSError as error:
            spent = TIMEOUT_SECONDS if isinstance(error, TimeoutError) else 0
            return dataclasses.replace(contact, silent_seconds=contact.silent_seconds + spent)

    async def _check_isolation(self) -> None:
        """The worker opens both its ports, but an enforced policy admits us only to that for peer RPC."""
        while True:
            before = self.isolated
            if await _succeeds(self._client.knock, KNOCK_SECONDS):
                self.isolated = False
            else:  # A worker that cannot be reached at all shows nothing.
                self.isolated = await _succeeds(self._client.probe) or bool(before)
            if self.isolated != before:
                self._tell(True)
            await asyncio.sleep(CHECK_AGAIN_SECONDS)

    async def _ask(self) -> Contact:
        known = self.contact.report
        wait = self._poll_seconds if known and not self.contact.silent_seconds else 0
        if known and known.state == State.JOINED:
            wait *= self._budget.slowdown
        try:
            async with _timeout_after(wait):
                answer = _parse(await self._client.get_report(known.revision if known else 0, wait))
        except OtherProtocol as other:
            return Contact(other_protocol=other.protocol)
        except ValidationError as error:
            raise BadAnswer(f"not a report: {str(error)[:300]}") from None
        if answer.id != self._worker:
            raise BadAnswer(f"worker {answer.id} answered at this address")
        if isinstance(answer, Report) and answer.protocol == PROTOCOL:
            return Contact(answer)
        return Contact(other_protocol=answer.protocol)


async def _succeeds(request: Callable[[], Awaitable[None]], wait: float = 0) -> bool:
    try:
        async with _timeout_after(wait):
            await request()
    except OSError:
        return False
    return True


def _parse(body: bytes) -> ReportHeader:
    """Returns a report, or only its header if it is in another protocol and the rest cannot be read."""
    try:
        return Report.model_validate_json(body)
    except ValidationError:
        if (header := ReportHeader.model_validate_json(body)).protocol == PROTOCOL:
            raise
        return header


@contextlib.asynccontextmanager
async def _timeout_after(wait: float) -> AsyncIterator[None]:
    """Times out `TIMEOUT_SECONDS` after `wait`, or later if the event loop has not had `TIMEOUT_TURNS` turns.

    By the clock alone, an overloaded operator would time out on answers that it has yet to read, add to its load by
    asking again, and end up replacing healthy workers.
    """
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def count_down(turns: int) -> None:
        nonlocal timer
        if turns:
            timer = loop.call_later(TIMEOUT_SECONDS / TIMEOUT_TURNS, count_down, turns - 1)
        else:
            timeout.reschedule(loop.time())

    async with asyncio.timeout(None) as timeout:
        timer = loop.call_later(wait + TIMEOUT_SECONDS / TIMEOUT_TURNS, count_down, TIMEOUT_TURNS - 1)
        try:
            yield
        finally:
            timer.cancel()


def _only_progress(before: Contact, after: Contact) -> bool:
    old, new = before.report, after.report
    if new is None:
        return before.other_protocol == after.other_protocol  # It is still starting, or still not understood.
    if old is None or before.silent_seconds or after.silent_seconds:
        return False
    # A newcomer's wait decides when it is admitted.
    return (old.revision, old.seen) == (new.revision, new.seen) and new.state == State.JOINED
