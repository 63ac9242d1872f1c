"""TensorFlow's collective runtime, re-formed in a live process."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from virtualflow.engines import internals
from virtualflow.engines.engine import Endpoint, EngineError
from virtualflow.engines.heap import keep_freed_buffers
from virtualflow.step.sums import constant

# Ranks follow the string order of task names, in which 10 comes before 2. So all task numbers have the same length.
FIRST_TASK = 1_000_000
ABORT_SECONDS = 30


class CollectiveEngine:
    """gRPC between CPUs, NCCL between GPUs."""

    has_all_reduce = True

    def __init__(self, worker: int, port: int, on_hang: Callable[[], None]) -> None:
        self.port = port
        self._worker = worker
        self._on_hang = on_hang
        self._lock = threading.Lock()
        self._idle = threading.Event()
        self._idle.set()
        keep_freed_buffers()
        self._context = internals.CollectiveContext()
        self.form(0, [Endpoint(worker, "localhost", port, gpu=False)])

    @property
    def has_all_to_all(self) -> bool:
        # TensorFlow's NCCL all-to-all loops over local devices only: across processes it is silently wrong.
        return not self._on_gpu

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
            self._on_gpu = all(member.gpu for member in members)
            self._instances: dict[tuple[int, int] | None, dict[tuple[Any, ...], list[tf.Tensor]]] = {}

    def abort(self, number: int) -> None:
        with self._lock:
            if self._number > number or self._aborted:
                return
            self._aborted = True
            threading.Thread(target=self._watch_abort, daemon=True).start()
            self._context.abort("the group was interrupted")

    def all_to_all(self, rows: tf.Tensor) -> list[tf.Tensor]:
        return tf.raw_ops.Unpack(value=self._run("CollectiveAllToAllV2", rows), num=self._size)

    def all_gather(self, vector: tf.Tensor, pair: tuple[int, int] | None = None) -> list[tf.Tensor]:
        rows = self._run("CollectiveGatherV2", tf.raw_ops.Reshape(tensor=vector, shape=constant(1, -1)), pair)
        return tf.raw_ops.Unpack(value=rows, num=rows.shape[0])

    def all_reduce(self, vector: tf.Tensor) -> tf.Tensor:
        return self._run("CollectiveReduceV2", vector, merge_op="Add", final_op="Id")

    def _run(self, operation: str, tensor: tf.Tensor, pair: tuple[int, int] | None = None, **options: str) -> tf.Tensor:
        inputs = [self._context.borrow(tensor), *self._keys(pair, (operation, tensor.dtype, *tensor.shape))]
        attributes = {"T": tensor.dtype.as_datatype_enum, "Nordering_token": 0, "communication_hint": "nccl", **options}
        self._idle.clear()
        try:
            result = self._context.run(
                operation, "/device:GPU:0" if self._on_gpu else "/device:CPU:0", inputs, attributes
            )
        except tf.errors.OpError as error:
            raise EngineError(error.message.rpartition("}} ")[2].partition("\n")[0]) from None
        finally:
            self._idle.set()
        if self._aborted:
            raise EngineError("the group was interrupted")  # An aborted NCCL transfer can report success.
        return result

    def _keys(self, pair: tuple[int, int] | None, kind: tuple[Any, ...]) -> list[tf.Tensor]:
        """The group's size and key, and the instance's key."""
        # A new shape under a used key aborts the group, and every fresh key leaks a little.
        instances = self._instances.setdefault(pair, {})
        if kind not in instances:
            group = (2, _pair_key(self._number, *pair)) if pair else (self._size, self._number)
            with tf.device("/device:CPU:0"):
                instances[kind] = [self._context.borrow(tf.constant(key)) for key in (*group, len(instances) + 1)]
        return instances[kind]

    def _watch_abort(self) -> None:
        if not self._idle.wait(ABORT_SECONDS):
            self._on_hang()


def _pair_key(number: int, low: int, high: int) -> int:
    """Above every whole group's key, and unlike that of any pair in a recent group. A rank has at most 12 bits."""
    return 1 << 30 | (number % 64) << 24 | low << 12 | high


def _task_name(worker: int) -> str:
    return f"/job:worker/replica:0/task:{FIRST_TASK + worker}"


def _host_port(member: Endpoint) -> str:
    host = "127.0.0.1" if member.address.startswith("/") else member.address
    return f"[{host}]:{member.port}" if ":" in host else f"{host}:{member.port}"
