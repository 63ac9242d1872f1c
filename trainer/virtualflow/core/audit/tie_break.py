"""A worker's part after an audit has found results that differ. Its state is of no further use to the job."""

import contextlib
import logging
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

from virtualflow.core.audit.audited_groups import TieBreakGroup
from virtualflow.core.audit.auditor import Auditor, Disagreement
from virtualflow.core.call import Call
from virtualflow.core.checkpoint.writer import CheckpointWriter
from virtualflow.core.executor import Executor
from virtualflow.core.group.peer_client import ASK_AGAIN_SECONDS, Wait
from virtualflow.core.group.posts import Posts
from virtualflow.core.host.clock import Clock
from virtualflow.core.host.reporter import Reporter
from virtualflow.core.host.state_machine import StateMachine
from virtualflow.core.open_call import Iterations
from virtualflow.core.protocol.peer_messages import CallState, Evidence, PostKey
from virtualflow.core.task import Interrupted
from virtualflow_api.audit import MAX_DEVICES, SAMPLES, DeviceSamples, Recomputation, Rollback

log = logging.getLogger(__name__)

DISCARD_SECONDS = 30
ITERATIONS_TO_A_STEP = 3
"""A task may run iterations that do not train, but reaches a training step within this many."""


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

    def report(self, call: Call, found: Disagreement) -> None:
        dispute = found.dispute
        one, other = (suspect.worker for suspect in dispute.suspects)
        log.warning(f"stopping, because workers {one} and {other} have got different bits at step {dispute.step}")
        self.posts.publish_state(PostKey("state", 0, call.index), call.save())
        evidence = Evidence(exchanges=found.exchanges, virtual_node=dispute.virtual_node)
        self.posts.publish(PostKey("evidence", 0, call.index), evidence.to_tree())
        if self.writer:
            # Doubtful checkpoints go now, so that no later job resumes from them, whatever becomes of this one.
            first_worker = max(self.machine.life.membership.member_ids) + 1
            self.writer.retract(Rollback(position=dispute.passed, first_worker=first_worker))
        self.reporter.update(dispute=dispute)

    def attend(self, call: Call) -> Iterations[NoReturn]:
        """Recomputes the disputed step if it is asked to, and then waits until the worker is dismissed."""
        self.reporter.start_timer(None)
        self.machine.wait_until(lambda life: life.recomputes)
        recomputation = yield from self._recompute(call, *self._fetch_evidence(call))
        if self.writer:
            self.writer.flush(DISCARD_SECONDS)
        self.reporter.update(recomputation=recomputation)
        while True:
            self.machine.wait_until(lambda life: False)

    def _fetch_evidence(self, call: Call) -> tuple[CallState, Evidence]:
        life, wait = self.machine.life, Wait(ASK_AGAIN_SECONDS)
        sources = [peer for peer in life.newest.peers if life.tie_break and peer.id == life.tie_break.source]
        self.machine.wait_until(lambda life: sources)  # Without one, it has been dismissed.
        while True:
            with contextlib.suppress(Interrupted):
                [evidence] = self.posts.fetch(sources, PostKey("evidence", 0, call.index), wait)
                state = self.posts.fetch_state(call, sources, PostKey("state", 0, call.index), wait)
                return state, Evidence.model_validate(evidence)
            self.clock.sleep(1)

    def _recompute(self, call: Call, state: CallState, evidence: Evidence) -> Iterations[Recomputation]:
        task, group = call.task, TieBreakGroup(evidence, self.virtual_nodes, self.executor)
        call.load(state)
        call.begin(group)
        data, devices = "", []
        for device, gpu in enumerate(self.executor.gpus()[:MAX_DEVICES]):
            samples = [self.executor.on_device(device, partial(self.auditor.sample, task)) for _ in range(SAMPLES)]
            data = samples[0][0]
            devices.append(DeviceSamples(gpu=gpu, checksums=[checksum for _, checksum in samples]))
        step = task.progress.step
        for _ in range(ITERATIONS_TO_A_STEP):
            if not task.done and task.progress.step == step:
                yield group
        kind, checksum = self.auditor.kind, task.state_checksum()
        return Recomputation(kind=kind, sample_data=data, devices=devices, virtual_node=group.checksum, state=checksum)
