"""Answering other workers. Each kind of question goes to the part of the worker that has registered for it."""

from collections.abc import Callable
from typing import Any, TypeVar

from virtualflow.core.codec import Tree
from virtualflow.core.comm.rpc_server import Allocator
from virtualflow.core.group.output_sharing import OutputSharing
from virtualflow.core.host.host import Host
from virtualflow.core.host.state_machine import StateMachine
from virtualflow.core.protocol.message import OUR_ENVELOPE, Envelope, Message
from virtualflow.core.protocol.peer_messages import OUTPUT_CHECKSUM, QUESTION, AskFiles, AskPiece

Q = TypeVar("Q", bound=Message)


class PeerServer:
    """Handlers run on the RPC server's thread. One that returns None is asked again after each `refresh`."""

    def __init__(self, host: Host, machine: StateMachine, output: OutputSharing, allocate: Allocator) -> None:
        self._output = output
        self._handlers: dict[type[Message], Callable[[Any], Message | None]] = {}
        self.rpc = host.open_rpc_server(self._answer, allocate)
        machine.listeners.append(self.refresh)

    def route(self, kind: type[Q], handler: Callable[[Q], Message | None]) -> None:
        self._handlers[kind] = handler

    def refresh(self) -> None:
        """Has the questions that are waiting looked at again. Every change of the worker's lifecycle does so too."""
        self.rpc.refresh()

    def _answer(self, asked: Tree) -> Tree:
        if Envelope.model_validate(asked) != OUR_ENVELOPE:
            return OUR_ENVELOPE.to_tree()
        question = QUESTION.validate_python(asked)
        if isinstance(question, AskFiles | AskPiece):
            return self._output.answer(question).to_wire()
        answer = self._handlers[type(question)](question)
        return answer and answer.to_wire() | {OUTPUT_CHECKSUM: self._output.checksum()}
