"""Asking other workers. Every question passes through here, with its timeout and the checks on who has answered."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

from virtualflow.core.codec import Tree
from virtualflow.core.comm.rpc_server import RpcServer
from virtualflow.core.comm.sockets import files_needed
from virtualflow.core.errors import FatalError
from virtualflow.core.group.output_sharing import OutputSharing
from virtualflow.core.host.host import Host
from virtualflow.core.host.reporter import Reporter
from virtualflow.core.host.state_machine import StateMachine
from virtualflow.core.protocol.message import OUR_ENVELOPE, Envelope
from virtualflow.core.protocol.peer_messages import OUTPUT_CHECKSUM, Question
from virtualflow.core.task import Interrupted
from virtualflow_api.messages import NOT_CONNECTED, Peer

ASK_AGAIN_SECONDS = 10
"""A connection that breaks loses its messages. The operator notices that in a group, but not outside one."""


@dataclass(frozen=True)
class Wait:
    """How long to wait for an answer. When the wait is given up, asking raises `Interrupted`."""

    timeout: float = math.inf
    """The most seconds that may pass with no data from any of the peers."""
    unless: Callable[[], object] = lambda: None
    """This is asked while nothing arrives. A true value ends the wait, and a string is taken for the cause."""
    on_data: Callable[[], None] = lambda: None


@dataclass
class PeerClient:
    """The one way in which a worker asks others."""

    host: Host
    rpc: RpcServer
    machine: StateMachine
    reporter: Reporter
    output: OutputSharing

    def ask(self, peers: Sequence[Peer], question: Question, wait: Wait) -> list[Tree]:
        """Returns the peers' answers, once this worker has the output files that they had when they answered."""
        answers = self._ask(peers, question, wait)
        checksums = {answer[OUTPUT_CHECKSUM]: peer for peer, answer in zip(peers, answers, strict=True)}
        for checksum, peer in checksums.items():
            if checksum and checksum != self.output.checksum():
                self.output.fetch(partial(self.ask_without_files, peer, wait))
        return answers

    def ask_without_files(self, peer: Peer, wait: Wait, question: Question) -> Tree:
        """Returns one peer's answer, which must not be one that tells this worker that some work is done."""
        return self._ask([peer], question, wait)[0]

    def _ask(self, peers: Sequence[Peer], question: Question, wait: Wait) -> list[Tree]:
        me, now = self.machine.life.worker, self.host.clock.now
        # Out of files, ZeroMQ aborts the process, or keeps trying to connect and says nothing.
        if (needed := files_needed(len(peers))) > self.host.open_files:
            self._refuse(
                "TooFewOpenFiles",
                f"Worker {me} needs {needed} open files to reach {len(peers)} other workers, "
                f"but its hard limit is {self.host.open_files}. Raise that limit (`ulimit -Hn`, or on a cluster "
                "LimitNOFILE of the nodes' container runtime), or use fewer workers.",
            )
        heard = now()

        def on_data() -> None:
            nonlocal heard
            heard = now()
            wait.on_data()

        def check() -> None:
            if cause := wait.unless():
                raise Interrupted(cause if isinstance(cause, str) else "")
            if now() - heard > wait.timeout:
                raise Interrupted(f"no answer has come for {wait.timeout:.0f} s")

        answers = self.rpc.ask(peers, question.to_wire(), check, on_data)
        for peer, answer in zip(peers, answers, strict=True):
            if (theirs := Envelope.model_validate(answer)) != OUR_ENVELOPE:
                self._refuse(
                    "ReleaseMismatch",
                    f"Worker {peer.id} runs VirtualFlow {theirs.release}, and worker {me} runs "
                    f"{OUR_ENVELOPE.release}. Workers of two releases cannot train together. To change the release, "
                    "suspend the job, give it the new image, and resume it.",
                )
        return answers

    def _refuse(self, reason: str, message: str) -> NoReturn:
        """A worker that has nothing to lose stops for good. One that holds the job's state waits for another group."""
        if not self.machine.life.holds_state:
            raise FatalError(message, reason)
        self.reporter.warn(NOT_CONNECTED, message)
        raise Interrupted(message)
