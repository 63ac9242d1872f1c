"""An engine on ZeroMQ, which can be authenticated and encrypted. Tensors pass through host memory."""

import struct
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
import zmq

from virtualflow.engines.engine import Endpoint, EngineError
from virtualflow.step.sums import HOST
from virtualflow.worker.sockets import Sockets

HEADER = struct.Struct("<QQQ")  # membership number, transfers so far between the two, the sender's rank
ABORT_POLL_MILLISECONDS = 10


class ZeroMQEngine:
    name = "zeromq"
    device = HOST
    has_all_reduce = False

    def __init__(self, worker: int, port: int, sockets: Sockets) -> None:
        self.port = port
        self._worker = worker
        self._sockets = sockets
        self._inbox = sockets.bind(zmq.PULL, port)
        self._outboxes: dict[int, zmq.Socket[bytes]] = {}
        self._aborted = -1

    def form(self, number: int, members: Sequence[Endpoint]) -> None:
        for outbox in self._outboxes.values():
            outbox.close()
        self._number, self._transfers = number, [0] * len(members)
        self._rank = [member.worker for member in members].index(self._worker)
        self._early: dict[tuple[int, int], zmq.Frame] = {}
        self._outboxes = {
            rank: self._sockets.connect(zmq.PUSH, member.address, member.port)
            for rank, member in enumerate(members)
            if rank != self._rank
        }

    def abort(self, number: int) -> None:
        self._aborted = max(self._aborted, number)

    def all_to_all(self, rows: tf.Tensor) -> list[tf.Tensor]:
        return self._swap(dict(enumerate(tf.raw_ops.Unpack(value=rows, num=rows.shape[0]))))

    def all_gather(self, vector: tf.Tensor) -> list[tf.Tensor]:
        return self._swap(dict.fromkeys(range(len(self._transfers)), vector))

    def all_reduce(self, vector: tf.Tensor) -> tf.Tensor:
        raise EngineError("ZeroMQ has no all-reduce of its own")

    def _swap(self, vectors: dict[int, tf.Tensor]) -> list[tf.Tensor]:
        """Takes what to send to each rank, this one among them."""
        for rank, vector in vectors.items():
            if rank != self._rank:
                self._transfers[rank] += 1
                header = HEADER.pack(self._number, self._transfers[rank], self._rank)
                self._outboxes[rank].send_multipart([header, np.asarray(vector).data], copy=False)
        own = vectors[self._rank]
        dtype = own.dtype.as_numpy_dtype
        return [
            own if rank == self._rank else tf.constant(np.frombuffer(self._receive(rank), dtype)) for rank in vectors
        ]

    def _receive(self, rank: int) -> memoryview:
        awaited = self._transfers[rank], rank
        # ZeroMQ never says that a peer is dead. Only the operator's word ends this wait.
        while awaited not in self._early:
            if self._aborted >= self._number:
                raise EngineError("the group was interrupted")
            if self._inbox.poll(ABORT_POLL_MILLISECONDS):
                header, payload = self._inbox.recv_multipart(copy=False)
                number, transfer, sender = HEADER.unpack(header.bytes)
                if number == self._number:
                    self._early[transfer, sender] = payload
        return self._early.pop(awaited).buffer
