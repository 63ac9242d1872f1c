"""TensorFlow's collective runtime on gRPC, re-formed in a live process. Only groups with a worker of 0.2.0 need it."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from virtualflow.compat.tf_context import CollectiveContext
from virtualflow.engines.engine import ABORT_SECONDS
from virtualflow.errors import EngineError
from virtualflow.step.sums import HOST, constant
from virtualflow.worker.mesh import Endpoint

# Ranks follow the string order of task names, in which 10 comes before 2. So all task numbers have the same length.
FIRST_TASK = 1_000_000


class CollectiveEngine:
    name = "grpc"
    device = HOST
    has_all_reduce = True

    def __init__(self, worker: int, port: int, on_hang: Callable[[], None]) -> None:
        self.port = port
        self._worker = worker
        self._on_hang = on_hang
        self._lock = threading.Lock()
        self._idle = threading.Event()
        self._idle.set()
        self._context = CollectiveContext()
        self.form(0, [Endpoint(worker, "localhost", port)])

    def form(self, number: int, members: Sequence[Endpoint]) -> None:
        # One lock with `abort`, because an abort that lands on the next group would poison it.
        with self._lock:
            cluster = tf.train.ClusterSpec({"worker": {FIRST_TASK + m.worker: _host_port(m) for m in members}})
            server = tf.train.ServerDef(
                cluster=cluster.as_cluster_def(),
                job_name="worker",
                task_index=FIRST_TASK + self._worker,
                protocol="grpc",
                port=self.port,
            )
            self._context.form(_task_name(members[0].worker), server)
            self._number, self._size, self._aborted = number, len(members), False
            self._instances: dict[tuple[Any, ...], list[tf.Tensor]] = {}

    def abort(self, number: int) -> None:
        with self._lock:
            if self._number > number or self._aborted:
                return
            self._aborted = True
            threading.Thread(target=self._watch_abort, daemon=True).start()
            self._context.abort("the group was interrupted")

    def all_to_all(self, rows: tf.Tensor) -> list[tf.Tensor]:
        return tf.raw_ops.Unpack(value=self._run("CollectiveAllToAllV2", rows), num=self._size)

    def all_gather(self, vector: tf.Tensor) -> list[tf.Tensor]:
        rows = self._run("CollectiveGatherV2", tf.raw_ops.Reshape(tensor=vector, shape=constant(1, -1)))
        return tf.raw_ops.Unpack(value=rows, num=self._size)

    def all_reduce(self, vector: tf.Tensor) -> tf.Tensor:
        return self._run("CollectiveReduceV2", vector, merge_op="Add", final_op="Id")

    def _run(self, operation: str, tensor: tf.Tensor, **options: str) -> tf.Tensor:
        if "GPU" in tensor.backing_device:
            with tf.device(HOST):
                tensor = tf.identity(tensor)
        inputs = [self._context.borrow(tensor), *self._keys((operation, tensor.dtype, *tensor.shape))]
        attributes = {"T": tensor.dtype.as_datatype_enum, "Nordering_token": 0, **options}
        self._idle.clear()
        try:
            result = self._context.run(operation, HOST, inputs, attributes)
        except tf.errors.OpError as error:
            raise EngineError(error.message.rpartition("}} ")[2].partition("\n")[0]) from None
        finally:
            self._idle.set()
        if self._aborted:
            raise EngineError("the group was interrupted")
        return result

    def _keys(self, kind: tuple[Any, ...]) -> list[tf.Tensor]:
        """The group's size and key, and the instance's key."""
        # A new shape under a used key aborts the group, and every fresh key leaks a little.
        if kind not in self._instances:
            keys = self._size, self._number, len(self._instances) + 1
            with tf.device(HOST):
                self._instances[kind] = [self._context.borrow(tf.constant(key)) for key in keys]
        return self._instances[kind]

    def _watch_abort(self) -> None:
        if not self._idle.wait(ABORT_SECONDS):
            self._on_hang()


def _task_name(worker: int) -> str:
    return f"/job:worker/replica:0/task:{FIRST_TASK + worker}"


def _host_port(member: Endpoint) -> str:
    host = member.address
    return f"[{host}]:{member.port}" if ":" in host else f"{host}:{member.port}"
