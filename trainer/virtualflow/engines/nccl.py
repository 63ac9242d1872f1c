"""An engine on NCCL, with one communicator for each group. Tensors go from GPU to GPU."""

import ctypes
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import tensorflow as tf

from virtualflow.engines.engine import ABORT_SECONDS
from virtualflow.errors import EngineError
from virtualflow.gpu import nccl
from virtualflow.gpu.driver import Gpu
from virtualflow.gpu.memory import is_mig
from virtualflow.step.sums import constant, span

CONNECT_SECONDS = 180
MAX_WORDS = 1024

Credentials = dict[str, str]
"""What a worker tells the others of its GPU, so that all can tell whether NCCL will work between them."""

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def obstacle(members: Mapping[int, Credentials | None]) -> str | None:
    """Why these workers cannot use NCCL, if so. All of them come to the same answer."""
    holders: dict[str, int] = {}
    for worker, own in members.items():
        if own is None:
            return f"worker {worker} has no GPU"
        if "obstacle" in own:
            return f"worker {worker} {own['obstacle']}"
        if (first := holders.setdefault(own["uuid"], worker)) != worker:
            return f"workers {first} and {worker} share a GPU"
    versions = sorted({own["version"] for own in members.values() if own})
    return f"the workers have NCCL {' and '.join(versions)}" if len(versions) > 1 else None


class NcclEngine:
    """On the worker's first GPU. No result may be trusted until a later `confirm` has returned."""

    name = "nccl"
    device = "/device:GPU:0"
    has_all_reduce = True

    def __init__(self, on_connecting: Callable[[float], None], on_hang: Callable[[], None]) -> None:
        """`on_connecting` is told again and again for how many seconds NCCL has been connecting to its peers."""
        self._physical = tf.config.get_visible_devices("GPU")[0]
        self._gpu = Gpu(int(self._physical.name.rpartition(":")[2]))
        self._on_connecting = on_connecting
        self._on_hang = on_hang
        self._communicator: nccl.Communicator | None = None
        self._aborted = -1

    def credentials(self) -> Credentials:
        if is_mig(self._physical):
            return {"obstacle": "has a MIG slice"}
        try:
            return {"uuid": self._gpu.uuid, "version": nccl.version()}
        except OSError as error:
            return {"obstacle": f"cannot load it: {error}"}

    def invite(self) -> bytes:
        """Called by one member. All pass the result to `form`."""
        try:
            with self._gpu.current():
                return nccl.unique_id()
        except OSError as error:
            raise EngineError(str(error)) from None

    def form(self, number: int, size: int, rank: int, invitation: bytes) -> None:
        """Returns when all members have called it."""
        self.release()
        self._number, self._size, self._confirmations = number, size, 0
        with tf.device(self.device):
            self._words = tf.raw_ops.Empty(shape=[(size + 1) * MAX_WORDS], dtype=tf.int64)
        self._words_address = _address(self._words)
        self._communicator = nccl.Communicator(self._gpu, size, self._watch)
        with self._transferring() as communicator:
            communicator.start(invitation, rank)

    def release(self) -> None:
        """Frees the last group's communicator. Its other members must be past their last transfer, or interrupted."""
        communicator, self._communicator = self._communicator, None
        if communicator:
            watchdog = threading.Timer(ABORT_SECONDS, self._on_hang)
            watchdog.start()
            with self._gpu.current():
                communicator.abort()  # If this fails, the GPU is in no state to go on, and the worker crashes.
            watchdog.cancel()

    def abort(self, number: int) -> None:
        self._aborted = max(self._aborted, number)

    def all_to_all(self, rows: tf.Tensor) -> list[tf.Tensor]:
        return self._gathered(nccl.Communicator.all_to_all, rows, rows.shape[1])

    def all_gather(self, vector: tf.Tensor) -> list[tf.Tensor]:
        return self._gathered(nccl.Communicator.all_gather, vector, vector.shape[0])

    def all_reduce(self, vector: tf.Tensor) -> tf.Tensor:
        vector, total = self._buffers(vector, vector.shape[0])
        with self._transferring() as communicator:
            communicator.all_reduce(_address(vector), _address(total), vector.shape[0], vector.dtype.name)
        return total

    def confirm(self, words: Sequence[int] = ()) -> list[list[int]]:
        """Returns every member's words, and proves that all earlier transfers were whole.

        A rank that aborts passes on whatever its buffers held, and its peers' transfers then end with no error. But it
        never gets as far as this call. Here each member sends a seal, a number that is used once, which no buffer can
        hold by chance.
        """
        self._confirmations += 1
        seal = self._number << 32 | self._confirmations % 2**32
        # Each word has a seal of its own, because NCCL may move the parts of a vector by different routes.
        ours = np.array([[seal, word] for word in (0, *words)], np.int64)
        if ours.size > MAX_WORDS:
            raise ValueError(f"An exchange carries at most {MAX_WORDS // 2 - 1} words, not {len(words)}.")
        heard = np.empty([self._size, *ours.shape], np.int64)
        source, target = self._words_address, self._words_address + MAX_WORDS * ours.itemsize
        with self._transferring() as communicator:
            self._gpu.upload(ours, source)
            communicator.all_gather(source, target, ours.nbytes)
            self._gpu.download(target, heard)
            if np.any(heard[:, :, 0] != seal):
                raise EngineError("another member left in the middle of the exchange")
        everyones: list[list[int]] = heard[:, 1:, 1].tolist()
        return everyones

    def _gathered(
        self, transfer: Callable[[nccl.Communicator, int, int, int], None], tensor: tf.Tensor, width: int
    ) -> list[tf.Tensor]:
        tensor, result = self._buffers(tensor, self._size * width)
        with self._transferring() as communicator:
            transfer(communicator, _address(tensor), _address(result), width * tensor.dtype.size)
        with tf.device(self.device):
            return [span(result, rank * width, width) for rank in range(self._size)]

    def _buffers(self, tensor: tf.Tensor, length: int) -> tuple[tf.Tensor, tf.Tensor]:
        """The tensor on the GPU, and room there for the result."""
        with tf.device(self.device):
            if not tensor.backing_device.endswith(self.device):
                tensor = tf.identity(tensor)
            return tensor, tf.raw_ops.Empty(shape=constant(length, dtype=tf.int32), dtype=tensor.dtype)

    @contextmanager
    def _transferring(self) -> Iterator[nccl.Communicator]:
        """Whatever goes wrong, the transfer has stopped before its tensors can be freed."""
        if self._communicator is None:
            raise EngineError("the group was interrupted")
        self._since = time.monotonic()
        try:
            self._watch(False)
            with self._gpu.current():
                yield self._communicator
        except BaseException as error:
            self.release()
            if isinstance(error, nccl.NcclError):
                raise EngineError(str(error)) from None
            raise

    def _watch(self, connecting: bool) -> None:
        if self._aborted >= self._number:
            raise EngineError("the group was interrupted")
        if connecting:
            if (seconds := time.monotonic() - self._since) > CONNECT_SECONDS:
                raise EngineError(f"NCCL did not connect to the other workers within {CONNECT_SECONDS} s")
            self._on_connecting(seconds)


def _address(tensor: tf.Tensor) -> int:
    """Valid while the tensor lives. TensorFlow first waits for all its kernels, so NCCL's stream may then use it."""
    capsule = tf.experimental.dlpack.to_dlpack(tensor)
    # A DLTensor starts with its data pointer, to which TensorFlow gives no offset.
    return ctypes.c_void_p.from_address(_capsule_pointer(capsule, b"dltensor")).value or 0
