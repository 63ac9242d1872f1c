"""The engine on ZeroMQ, whose messages are encrypted. Tensors pass through host memory."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from virtualflow.backends.tensorflow.step.sums import HOST
from virtualflow.core.comm.mesh import Endpoint, Mesh
from virtualflow.core.comm.sockets import MeshSockets


class ZeroMQEngine:
    device = HOST

    def __init__(self, worker: int, port: int, sockets: MeshSockets, name: str = "zeromq") -> None:
        self.name = name
        self.port = port
        self.mesh = Mesh(worker, port, sockets)

    def form(self, number: int, members: Sequence[Endpoint]) -> None:
        """Takes on a new group, ranked by worker id."""
        self.mesh.form(number, members)

    def abort(self, number: int) -> None:
        self.mesh.abort(number)

    def all_to_all(self, rows: tf.Tensor) -> list[tf.Tensor]:
        return self._swap(tf.raw_ops.Unpack(value=rows, num=rows.shape[0]))

    def all_gather(self, vector: tf.Tensor) -> list[tf.Tensor]:
        return self._swap([vector] * self.mesh.size)

    def _swap(self, vectors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Takes what to send to each rank, this one among them."""
        received = self.mesh.swap(lambda rank: np.asarray(vectors[rank]).reshape(-1).view(np.uint8).data)
        return [
            tf.constant(np.frombuffer(received[rank], own.dtype.as_numpy_dtype)) if rank in received else own
            for rank, own in enumerate(vectors)
        ]
