"""An engine on NCCL, with one communicator for each group. Tensors go from GPU to GPU."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from virtualflow.core.backend import Backend, Tensor
from virtualflow.core.comm.flow import ALIGNMENT, Slice
from virtualflow.core.comm.nccl_choice import Credentials
from virtualflow.core.comm.nccl_watchdog import Watchdog
from virtualflow.core.cuda import management, nccl
from virtualflow.core.cuda.driver import Gpu
from virtualflow.core.errors import EngineError

CONNECT_SECONDS = 180
MAX_WORDS = 1024
P2P_CHANNELS = 8
"""NCCL takes about 14 MB of the GPU for each peer and channel. On an NVSwitch it would choose 32 channels, which among
8 GPUs come to 3.3 GB."""
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
"""It is equal in all containers of one machine."""


def keep_on_loopback() -> None:
    """Keeps a local job off the network. Left to itself, NCCL listens on the first interface, and admits anybody."""
    os.environ["NCCL_SOCKET_IFNAME"] = "=lo"
    os.environ.pop("NCCL_COMM_ID", None)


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
        self._watchdog: Watchdog | None = None
        self._error: str | None = None
        self._aborted = -1
        self.has_worked = False
        """Whether NCCL has ever carried a result of this worker's."""
        self.failures: list[list[int]] = []
        """The members of each group that has tried NCCL since it last did. The connector adds them."""
        self._held: dict[int, tuple[int, Tensor, Tensor]] = {}
        self._arriving: list[Slice] = []
        os.environ.setdefault("NCCL_MAX_P2P_NCHANNELS", str(P2P_CHANNELS))

    def credentials(self) -> Credentials:
        """Returns what `nccl_choice` needs to know of this worker."""
        if not self._devices.cuda:
            return {"obstacle": "keeps its model on the CPU"}
        if self._gpu.is_mig:
            return {"obstacle": "has a MIG slice"}
        try:
            own = {"uuid": self._gpu.uuid, "version": nccl.version()}
        except OSError as error:
            return {"obstacle": f"cannot load it: {error}"}
        return own | self._nvlink | ({"error": self._error} if self._error else {})

    def invite(self) -> bytes:
        """Returns what the members meet by. One of them calls this, and all pass the result to `form`."""
        try:
            with self._gpu.current():
                return nccl.unique_id()
        except OSError as error:
            raise self._failure(str(error)) from None

    def form(self, number: int, size: int, rank: int, invitation: bytes) -> None:
        """Starts the communicator of the group with this number, and returns when all members have done so."""
        self.release()
        self._number, self._size, self._confirmations = number, size, 0
        self._words_address, self._words = self._cuda.pin(self._cuda.empty((size + 1) * MAX_WORDS, np.dtype(np.int64)))
        self._cuda.make_room()
        self._watchdog = Watchdog(number, self._gpu, nccl.Communicator(self._gpu, size, self._watch), self._on_hang)
        with self._transferring() as communicator:
            communicator.start(invitation, rank)

    def release(self) -> None:
        """Frees the last group's communicator. Its other members must be past their last transfer, or interrupted."""
        watchdog, self._watchdog = self._watchdog, None
        if watchdog:
            watchdog.end()
        self._held, self._arriving = {}, []

    def abort(self, number: int) -> None:
        """Fails the present and future transfers of groups up to this number. Any thread may call it."""
        self._aborted = max(self._aborted, number)
        if (watchdog := self._watchdog) and watchdog.number <= number:
            watchdog.end_soon()

    def note_success(self) -> None:
        """Call this when a whole result has been confirmed. A start and a few words prove too little."""
        self.has_worked, self.failures, self._error = True, [], None

    def all_gather(self, vector: Tensor) -> list[Tensor]:
        """Returns each member's vector, in the order of the ranks. All have the same length."""
        width, dtype = vector.shape[0], self._tensors.dtype(vector)
        result = self._cuda.empty(self._size * width, dtype)
        source, target = self._hold(vector), self._hold(result)
        with self._transferring() as communicator:
            communicator.all_gather(source, target, width * dtype.itemsize)
        self._arriving = [Slice(result, rank * width, width) for rank in range(self._size)]
        return self.wait()

    def padded(self, vector: Tensor, length: int) -> Tensor:
        """Returns the vector, followed by whatever the GPU's memory held, up to this length."""
        spare = length - vector.shape[0]
        return self._tensors.join([vector, self._cuda.empty(spare, self._tensors.dtype(vector))]) if spare else vector

    def start_all_reduce(self, vector: Tensor) -> Tensor:
        """Starts NCCL's own sum, whose order is not fixed. The result must not be used before `wait`."""
        length, dtype = vector.shape[0], self._tensors.dtype(vector)
        total = self._cuda.empty(length, dtype)
        source, target = self._hold(vector), self._hold(total)
        with self._transferring() as communicator:
            communicator.all_reduce(source, target, length, dtype.name)
        return total

    def start(self, sends: Sequence[tuple[int, Slice]], receives: Sequence[tuple[int, int, np.dtype[Any]]]) -> None:
        """Starts a transfer. A send is a rank and a slice, and a receive is a rank, a length and a type."""
        lengths: Counter[np.dtype[Any]] = Counter()
        starts = []
        for _, length, dtype in receives:
            starts.append(lengths[dtype])
            lengths[dtype] += length + -length % ALIGNMENT
        rooms = {dtype: self._cuda.empty(length, dtype) for dtype, length in lengths.items()}
        arriving = [(rank, Slice(rooms[t], at, n)) for (rank, n, t), at in zip(receives, starts, strict=True)]
        messages = [[self._message(*each) for each in side] for side in (sends, arriving)]
        with self._transferring() as communicator:
            communicator.swap(*messages)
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

    @cached_property
    def _nvlink(self) -> Credentials:
        """Names the machine, if the GPU has NVLink."""
        is_linked = _BOOT_ID.exists() and management.has_nvlink(self._gpu.label)
        return {"nvlink": _BOOT_ID.read_text().strip()} if is_linked else {}

    def _failure(self, text: str) -> EngineError:
        """Keeps an error of NCCL's own for the credentials, since the other members see only an interruption."""
        self._error = text
        return EngineError(text)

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
        """Surrounds calls of NCCL. Whatever goes wrong, the transfer has stopped before its tensors can be freed.

        Nothing within may wait for the framework's kernels, or the watchdog would take a long one for a hang.
        """
        if (watchdog := self._watchdog) is None:
            raise EngineError("the group was interrupted")
        self._since = time.monotonic()
        try:
            with watchdog.lock, self._gpu.current():
                self._watch(False)
                yield watchdog.communicator
        except BaseException as error:
            self.release()
            if isinstance(error, nccl.NcclError):
                raise self._failure(str(error)) from None
            raise

    def _watch(self, connecting: bool) -> None:
        if self._aborted >= self._number:
            raise EngineError("the group was interrupted")
        if connecting:
            if (seconds := time.monotonic() - self._since) > CONNECT_SECONDS:
                raise self._failure(f"NCCL did not connect to the other workers within {CONNECT_SECONDS} s")
            self._on_connecting(seconds)
