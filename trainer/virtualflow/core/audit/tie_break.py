"""A worker's part after an audit has found results that differ. Its state is of no further use to the job.

In a loop of the script's own, the members stop within the exchange in dispute, and run its node again right there. A
newcomer runs the body up to that exchange, from the state before the iteration and with the earlier results. If that
state was not kept, it can decide nothing, and the job goes back to before either suspect joined.
"""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NoReturn, TypeVar

from virtualflow.core.audit.audited_groups import Run, TieBreakGroup
from virtualflow.core.audit.auditor import ITERATIONS_TO_A_STEP, Auditor, Disagreement
from virtualflow.core.call import Call
from virtualflow.core.checkpoint.writer import CheckpointWriter
from virtualflow.core.executor import Executor
from virtualflow.core.group.peer_client import ASK_AGAIN_SECONDS, Wait
from virtualflow.core.group.posts import Posts
from virtualflow.core.host.clock import Clock
from virtualflow.core.host.reporter import Reporter
from virtualflow.core.host.state_machine import StateMachine
from virtualflow.core.open_call import Iterations
from virtualflow.core.protocol.peer_messages import CallState, Evidence, PostKey, Section
from virtualflow.core.task import Group, Interrupted
from virtualflow_api.audit import MAX_DEVICES, SAMPLES, DeviceSamples, Recomputation, Rollback
from virtualflow_api.messages import Peer

log = logging.getLogger(__name__)

T = TypeVar("T")

DISCARD_SECONDS = 30

Samples = tuple[str, list[DeviceSamples]]
"""A name that is equal for equal work, and what each device has made of that work."""

_NO_SAMPLES: Samples = "", [DeviceSamples(checksums=[""])]


@dataclass
class Recomputer:
    """Publishes the evidence of a disagreement, and recomputes the disputed step for the operator."""

    virtual_nodes: int
    executor: Executor
    auditor: Auditor
    clock: Clock
    machine: StateMachine
    posts: Posts
    reporter: Reporter
    writer: CheckpointWriter | None

    def report(self, call: Call, found: Disagreement, section: Section | None = None) -> None:
        """Takes the `section` that has ended at the exchange in dispute, if this worker is within the script's loop."""
        dispute = found.dispute
        one, other = (suspect.worker for suspect in dispute.suspects)
        log.warning(f"stopping, because workers {one} and {other} have got different bits at step {dispute.step}")
        if state := found.start if section else call.save():
            self.posts.publish_state(PostKey("state", 0, call.index), state)
        evidence = Evidence(
            exchanges=found.exchanges, virtual_node=dispute.virtual_node, section=section, has_state=bool(state)
        )
        self.posts.publish(PostKey("evidence", 0, call.index), evidence.to_tree())
        if self.writer:
            # Doubtful checkpoints go now, so that no later job resumes from them, whatever becomes of this one.
            first_worker = max(self.machine.life.membership.member_ids) + 1
            self.writer.retract(Rollback(position=dispute.passed, first_worker=first_worker))
        self.reporter.update(dispute=dispute)

    def attend(self, call: Call) -> Iterations[NoReturn]:
        """Recomputes the disputed step if it is asked to, and then waits until the worker is dismissed."""
        evidence = self._await_evidence(call)
        if not evidence.has_state:
            self._conclude(_NO_SAMPLES)
        state = self._fetch(partial(self.posts.fetch_state, call, key=PostKey("state", 0, call.index)))
        self._conclude(*(yield from self._recompute(call, state, evidence)))

    def attend_within(self, call: Call, section: Section) -> Group | None:
        """Returns a group whose exchange does what `attend` does, or None if that is not the exchange in dispute."""
        if (evidence := self._await_evidence(call)).section != section:
            return None
        from_here = evidence.model_copy(update={"exchanges": []})
        return TieBreakGroup(from_here, self.virtual_nodes, self.executor, self._conclude_with_node)

    def _await_evidence(self, call: Call) -> Evidence:
        self.reporter.start_timer(None)
        self.machine.wait_until(lambda life: life.recomputes)
        [evidence] = self._fetch(partial(self.posts.fetch, key=PostKey("evidence", 0, call.index)))
        return Evidence.model_validate(evidence)

    def _fetch(self, fetch: Callable[..., T]) -> T:
        life = self.machine.life
        sources: list[Peer] = [p for p in life.newest.peers if life.tie_break and p.id == life.tie_break.source]
        self.machine.wait_until(lambda life: sources)  # Without one, it has been dismissed.
        while True:
            with contextlib.suppress(Interrupted):
                return fetch(sources, wait=Wait(ASK_AGAIN_SECONDS))
            self.clock.sleep(1)

    def _recompute(
        self, call: Call, state: CallState, evidence: Evidence
    ) -> Iterations[tuple[Samples, str | None, str]]:
        task, samples = call.task, _NO_SAMPLES

        def sample_node(run: Run) -> None:
            nonlocal samples
            samples = self._sample_node(run)

        on_dispute = None if call.can_rewind else self._conclude_with_node if evidence.section else sample_node
        group = TieBreakGroup(evidence, self.virtual_nodes, self.executor, on_dispute)
        call.load(state)
        call.begin(group)
        if call.can_rewind:
            samples = self._sample(partial(self.auditor.sample, task))
        step = task.progress.step
        for _ in range(ITERATIONS_TO_A_STEP):
            if not task.done and task.progress.step == step:
                yield group
        return samples, group.checksum, task.state_checksum()

    def _sample(self, sample: Callable[[], tuple[str, str]]) -> Samples:
        data, devices = "", []
        for device, gpu in enumerate(self.executor.gpus()[:MAX_DEVICES]):
            samples = [self.executor.on_device(device, sample) for _ in range(SAMPLES)]
            data = samples[0][0]
            devices.append(DeviceSamples(gpu=gpu, checksums=[checksum for _, checksum in samples]))
        return data, devices

    def _sample_node(self, run: Run) -> Samples:
        return self._sample(lambda: ("node", run()))

    def _conclude_with_node(self, run: Run) -> NoReturn:
        self._conclude(self._sample_node(run), run())

    def _conclude(self, samples: Samples, node: str | None = None, state: str = "") -> NoReturn:
        data, devices = samples
        if self.writer:
            self.writer.flush(DISCARD_SECONDS)
        kind = self.auditor.kind
        self.reporter.update(
            recomputation=Recomputation(kind=kind, sample_data=data, devices=devices, virtual_node=node, state=state)
        )
        while True:
            self.machine.wait_until(lambda life: False)
