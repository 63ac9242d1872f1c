"""How workers talk outside the engine: each answers questions from a thread, and may answer late.

Forming a group needs this, because an engine cannot be used until all its members have re-formed it. Leaving workers
and newcomers use it too, since they are in no engine's group.
"""

import contextlib
import json
import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence

import zmq

from virtualflow.core import codec
from virtualflow.core.codec import Tree
from virtualflow.core.comm.sockets import RpcSockets
from virtualflow_api.messages import Peer, Port

log = logging.getLogger(__name__)

Answerer = Callable[[Tree], Tree]
"""An answerer returns None for "not yet", and is then asked again after each `refresh`."""
Allocator = Callable[[int], memoryview]

CHUNK_BYTES = 4 << 20
QUEUED_CHUNKS = 4
"""With no limit, a slow asker would hold a state twice: in ZeroMQ's queue, and in the arrays that it fills."""
POLL_MILLISECONDS = 10


class _Answer:
    def __init__(self, allocate: Allocator) -> None:
        self._allocate = allocate
        self.frames: list[memoryview] = []
        self._chunks: deque[memoryview] = deque()

    def take(self, message: memoryview) -> bool:
        """Takes the answer's next message, and returns whether that was its last."""
        if self.frames:
            self._chunks.popleft()[:] = message
        else:
            self.frames = list(map(self._allocate, json.loads(bytes(message))))
            self._chunks += (f[at : at + CHUNK_BYTES] for f in self.frames for at in range(0, len(f), CHUNK_BYTES))
        return not self._chunks


class RpcServer:
    """Answers peers' questions on a thread of its own, and sends this worker's questions to them."""

    def __init__(self, sockets: RpcSockets, answer: Answerer, allocate: Allocator) -> None:
        self._allocate = allocate
        self._sockets = sockets
        self._answer = answer
        self._server = sockets.bind(zmq.ROUTER, Port.PEER_RPC)
        self._bell, self._ringer = os.pipe()
        threading.Thread(target=self._serve, name="virtualflow-peer-rpc", daemon=True).start()

    def refresh(self) -> None:
        os.write(self._ringer, b"!")

    def ask(
        self, peers: Sequence[Peer], question: Tree, check: Callable[[], None], on_data: Callable[[], None]
    ) -> list[Tree]:
        """Returns the peers' answers. It waits for ever, unless `check` raises."""
        with contextlib.ExitStack() as stack:
            connect = self._sockets.connect
            lines = [stack.enter_context(connect(zmq.DEALER, p.address, Port.PEER_RPC, QUEUED_CHUNKS)) for p in peers]
            for line in lines:
                line.send(json.dumps(question).encode())

            # They are all read at once, since each peer has a link of its own.
            poller, answers = zmq.Poller(), {line: _Answer(self._allocate) for line in lines}
            for line in lines:
                poller.register(line, zmq.POLLIN)
            while poller.sockets:
                if not (ready := poller.poll(POLL_MILLISECONDS)):
                    check()
                for line, _ in ready:
                    on_data()
                    if answers[line].take(line.recv(copy=False).buffer):
                        poller.unregister(line)
            return [codec.from_frames(answer.frames) for answer in answers.values()]

    def _serve(self) -> None:
        poller = zmq.Poller()
        poller.register(self._server, zmq.POLLIN)
        poller.register(self._bell, zmq.POLLIN)
        waiting: list[list[bytes]] = []
        while True:
            ready = dict(poller.poll())
            fresh = []
            if self._bell in ready:
                os.read(self._bell, 4096)
                fresh, waiting = waiting, []
            if self._server in ready:
                fresh.append(self._server.recv_multipart())
            for message in fresh:
                try:
                    asker, question = message
                    if (answer := self._answer(json.loads(question))) is None:
                        waiting.append(message)
                    else:
                        self._send(asker, answer)
                except Exception:
                    log.exception("a peer's question could not be answered")

    def _send(self, asker: bytes, answer: Tree) -> None:
        # It goes in chunks, so that the asker can tell a long transfer from a stuck one.
        frames = [memoryview(frame) for frame in codec.to_frames(answer)]
        self._server.send_multipart([asker, json.dumps([len(frame) for frame in frames]).encode()])
        for frame in frames:
            for start in range(0, len(frame), CHUNK_BYTES):
                self._server.send_multipart([asker, frame[start : start + CHUNK_BYTES]], copy=False)
