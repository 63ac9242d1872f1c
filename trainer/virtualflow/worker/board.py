"""How workers talk outside the engine: each answers questions from a thread, and may answer late.

Forming a group needs this, because an engine cannot be used until all its members have re-formed it. Donors and
newcomers use it too, since they are in no engine's group.
"""

import contextlib
import json
import logging
import os
import threading
from collections.abc import Callable, Sequence

import numpy as np
import zmq

from virtualflow import codec
from virtualflow.codec import Tree
from virtualflow.worker.sockets import Sockets
from virtualflow_api.messages import Peer, Port

log = logging.getLogger(__name__)

Answerer = Callable[[Tree], Tree]
"""Returns None for "not yet", and is then asked again after each `refresh`."""

CHUNK_BYTES = 4 << 20
QUEUED_CHUNKS = 4
"""With no limit, a slow asker would hold a state twice: in ZeroMQ's queue, and in the arrays that it fills."""
POLL_MILLISECONDS = 10


class Board:
    def __init__(self, sockets: Sockets, answer: Answerer) -> None:
        self._sockets = sockets
        self._answer = answer
        self._server = sockets.bind(zmq.ROUTER, Port.BOARD)
        self._bell, self._ringer = os.pipe()
        threading.Thread(target=self._serve, name="virtualflow-board", daemon=True).start()

    def refresh(self) -> None:
        os.write(self._ringer, b"!")

    def ask(
        self, peers: Sequence[Peer], question: Tree, check: Callable[[], None], on_data: Callable[[], None]
    ) -> list[Tree]:
        """Returns the peers' answers. It waits for ever, unless `check` raises."""
        with contextlib.ExitStack() as stack:
            connect = self._sockets.connect
            lines = [stack.enter_context(connect(zmq.DEALER, p.address, Port.BOARD, QUEUED_CHUNKS)) for p in peers]
            for line in lines:
                line.send(json.dumps(question).encode())

            def receive(line: zmq.Socket[bytes]) -> memoryview:
                while not line.poll(POLL_MILLISECONDS):
                    check()
                on_data()
                return line.recv(copy=False).buffer

            answers = []
            for line in lines:
                # Unlike a bytearray, this is not zeroed first, and gets huge pages.
                frames = [np.empty(size, np.uint8).data for size in json.loads(bytes(receive(line)))]
                for frame in frames:
                    for start in range(0, len(frame), CHUNK_BYTES):
                        frame[start : start + CHUNK_BYTES] = receive(line)
                answers.append(codec.from_frames(frames))
            return answers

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
        # In chunks, so that the asker can tell a long transfer from a stuck one.
        frames = [memoryview(frame) for frame in codec.to_frames(answer)]
        self._server.send_multipart([asker, json.dumps([len(frame) for frame in frames]).encode()])
        for frame in frames:
            for start in range(0, len(frame), CHUNK_BYTES):
                self._server.send_multipart([asker, frame[start : start + CHUNK_BYTES]], copy=False)
