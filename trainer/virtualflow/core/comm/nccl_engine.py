"""An engine on NCCL, with one communicator for each group. Tensors go from GPU to GPU."""

import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from virtualflow.core.backend import Backend, Tensor
from virtualflow.core.comm.flow import ALIGNMENT, Slice
from virtualflow.core.cuda import nccl
from virtualflow.core.cuda.driver import Gpu
from virtualflow.core.errors import EngineError

CONNECT_SECONDS = 180
ABORT_SECONDS = 30
"""A worker whose aborted transfer has not ended after this long exits."""
MAX_WORDS = 1024

Credentials = dict[str, str]
"""What a worker tells the others of its GPU, so that all can tell whether NCCL will work between them."""


def keep_on_loopback() -> None:
    """Keeps a local job off the network. Left to itself, NCCL listens on the first interface, and admits anybody."""
    os.environ["NCCL_SOCKET_IFNAME"] = "=lo"
    os.environ.pop("NCCL_COMM_ID", None)


def obstacle(members: Mapping[int, Credentials | None]) -> str | None:
    """Returns why these workers cannot use NCCL, or None if they can. All of them come to the same answer."""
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
    """Moves tensors between the first GPUs of a group's members, one transfer at a time.

    All members make the same calls in the same order. No result may be trusted until a later `confirm` has returned.
    """

    def __init__(self, backend: Backend, on_connecting: Callable[[float], None], on_hang: Callable[[], None]) -> None:
        """`on_connecting` is told again and again for how many seconds NCCL has been connecting to its peers."""
        assert backend.devices.cuda, "NCCL needs a GPU"
        self._tensors, self._devices, self._cuda = backend.tensors, backend.devices, backend.devices.cuda
        self._gpu = Gpu(self._cuda.ordinal(0))
        self._on_connecting = on_connecting
        self._on_hang = on_hang
        self._communicator: nccl.Communicator | None = None
        self._aborted = -1
        self._held: dict[int, tuple[int, Tensor, Tensor]] = {}
        self._arriving: list[Slice] = []

    def credentials(self) -> Credentials:
        """Returns what `obstacle` needs to know of this worker."""
        if self._gpu.is_mig:
            return {"obstacle": "has a MIG slice"}
        try:
            return {"uuid": self._gpu.uuid, "version": nccl.version()}
        except OSError as error:
            return {"obstacle": f"cannot load it: {error}"}

    def invite(self) -> bytes:
        """Returns what the members meet by. One of them calls this, and all pass the result to `form`."""
        try:
            with self._gpu.current():
                return nccl.unique_id()
        except OSError as error:
            raise EngineError(str(error)) from None

    def form(self, number: int, size: int, rank: int, invitation: bytes) -> None:
        """Starts the communicator of the group with this number, and returns when all members have done so."""
        self.release()
        self._number, self._size, self._confirmations = number, size, 0
        self._words_address, self._words = self._cuda.pin(self._cuda.empty((size + 1) * MAX_WORDS, np.dtype(np.int64)))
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
        self._held, self._arriving = {}, []

    def abort(self, number: int) -> None:
        """Fails the present and future transfers of groups up to this number. Any thread may call it."""
        self._aborted = max(self._aborted, number)

    def all_gather(self, vector: Tensor) -> list[Tensor]:
        """Returns each member's vector, in the order of the ranks. All have the same length."""
        width, dtype = vector.shape[0], self._tensors.dtype(vector)
        with self._transferring() as communicator:
            result = self._cuda.empty(self._size * width, dtype)
            communicator.all_gather(self._hold(vector), self._hold(result), width * dtype.itemsize)
        self._arriving = [Slice(result, rank * width, width) for rank in range(self._size)]
        return self.wait()

    def padded(self, vector: Tensor, length: int) -> Tensor:
        """Returns the vector, followed by whatever the GPU's memory held, up to this length."""
        spare = length - vector.shape[0]
        return self._tensors.join([vector, self._cuda.empty(spare, self._tensors.dtype(vector))]) if spare else vector

    def start_all_reduce(self, vector: Tensor) -> Tensor:
        """Starts NCCL's own sum, whose order is not fixed. The result must not be used before `wait`."""
        length, dtype = vector.shape[0], self._tensors.dtype(vector)
        with self._transferring() as communicator:
            total = self._cuda.empty(length, dtype)
            communicator.all_reduce(self._hold(vector), self._hold(total), length, dtype.name)
        return total

    def start(self, sends: Sequence[tuple[int, Slice]], receives: Sequence[tuple[int, int, np.dtype[Any]]]) -> None:
        """Starts a transfer. A send is a rank and a slice, and a receive is a rank, a length and a type."""
        lengths: Counter[np.dtype[Any]] = Counter()
        starts = []
        for _, length, dtype in receives:
            starts.append(lengths[dtype])
            lengths[dtype] += length + -length % ALIGNMENT
        with self._transferring() as communicator:
            rooms = {dtype: self._cuda.empty(length, dtype) for dtype, length in lengths.items()}
            arriving = [(rank, Slice(rooms[t], at, n)) for (rank, n, t), at in zip(receives, starts, strict=True)]
            communicator.swap(*([self._message(*each) for each in side] for side in (sends, arriving)))
        self._arriving = [piece for _, piece in arriving]

    def wait(self) -> list[Tensor]:
        """Waits for the transfer under way, if there is one, and returns what it has received."""
        if self._held:
            with self._transferring() as communicator:
                communicator.wait()
        arrived, self._arriving, self._held = self._arriving, [], {}
        with self._devices.using(0):
            return [self._tensors.cut(*piece) for piece in arrived]

    def confirm(self, words: Sequence[int] = ()) -> list[list[int]]:
        """Returns every member's words, and proves that all earlier transfers were whole.

        A rank that aborts passes on whatever its buffers held, and its peers' transfers then end with no error. But it
        never gets as far as this call. Here each member sends a nonce, a number that is used once, which no buffer can
        hold by chance.
        """
        self._confirmations += 1
        nonce = self._number << 32 | self._confirmations % 2**32
        # Each word has a nonce of its own, because NCCL may move the parts of a vector by different routes.
        ours = np.array([[nonce, word] for word in (0, *words)], np.int64)
        if ours.size > MAX_WORDS:
            raise ValueError(f"An exchange carries at most {MAX_WORDS // 2 - 1} words, not {len(words)}.")
        heard = np.empty([self._size, *ours.shape], np.int64)
        source, target = self._words_address, self._words_address + MAX_WORDS * ours.itemsize
        with self._transferring() as communicator:
            self._gpu.upload(ours, source)
            communicator.all_gather(source, target, ours.nbytes)
            communicator.wait()
            self._gpu.download(target, heard)
            if np.any(heard[:, :, 0] != nonce):
                raise EngineError("another member left in the middle of the exchange")
        everyones: list[list[int]] = heard[:, 1:, 1].tolist()
        return everyones

    def _message(self, rank: int, piece: Slice) -> nccl.Message:
        size = self._tensors.dtype(piece.vector).itemsize
        return rank, self._hold(piece.vector) + piece.start * size, piece.length * size

    def _hold(self, tensor: Tensor) -> int:
        """Returns a tensor's address on the GPU, where it stays until the transfer has ended."""
        if id(tensor) not in self._held:
            self._held[id(tensor)] = *self._cuda.pin(tensor), tensor
        return self._held[id(tensor)][0]

    @contextmanager
    def _transferring(self) -> Iterator[nccl.Communicator]:
        """Surrounds calls of NCCL. Whatever goes wrong, the transfer has stopped before its tensors can be freed."""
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
