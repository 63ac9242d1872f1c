"""One NCCL communicator, none of whose calls blocks.

TensorFlow's own use of NCCL starts communicators in a way that cannot be interrupted, and its all-to-all is wrong
across processes. So this calls the C library. ctypes lets go of the GIL during each call.
"""

import ctypes
import time
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p

from virtualflow.core.cuda import libraries
from virtualflow.core.cuda.driver import Gpu

DATA_TYPES = {"int32": 2, "int64": 4, "float16": 6, "float32": 7, "float64": 8}
_BYTE = 1
_SUM = 0
_IN_PROGRESS = 7
_SPIN_SECONDS = 0.002
"""Waits are mostly shorter than this, and a sleep would add a tenth of a millisecond to each."""

Message = tuple[int, int, int]
"""A message is the other rank, an address on the GPU, and a number of bytes."""


class NcclError(OSError):
    """A call of NCCL failed."""


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


class _Config(ctypes.Structure):
    """`ncclConfig_t` as of release 2.14. Later ones read `size` bytes of it, and take their defaults for the rest."""

    _fields_ = (("size", c_size_t), ("magic", c_uint), ("version", c_uint), ("blocking", c_int))


def version() -> str:
    code = c_int()
    _call("ncclGetVersion", byref(code))
    return f"{code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}"


def unique_id() -> bytes:
    """Returns what the ranks of a new communicator meet by. It leads to this process."""
    made = _UniqueId()
    _call("ncclGetUniqueId", byref(made))
    return bytes(made)


class Communicator:
    """One rank of an NCCL communicator.

    Use it from one thread at a time, within `gpu.current()`. After any exception, only `abort` may be called.

    `start` and `wait` call `watch(connecting)` all the while, which may raise. NCCL is `connecting` to its peers at the
    start, and again whenever it first needs another route. Each transfer must be waited for before the next.
    """

    def __init__(self, gpu: Gpu, size: int, watch: Callable[[bool], None]) -> None:
        self._gpu = gpu
        self._size = size
        self._watch = watch
        self._handle = c_void_p()

    def start(self, meeting: bytes, rank: int) -> None:
        config = _Config(ctypes.sizeof(_Config), 0xCAFEBEEF, 21400, 0)
        meeting_id = _UniqueId.from_buffer_copy(meeting)
        _call("ncclCommInitRankConfig", byref(self._handle), self._size, meeting_id, rank, byref(config))
        if not self._handle:
            raise NcclError("ncclCommInitRankConfig made no communicator")
        self.wait()

    def all_gather(self, source: int, target: int, size: int) -> None:
        """Starts gathering `size` bytes from each rank. The addresses are the GPU's."""
        self._queue("ncclAllGather", c_void_p(source), c_void_p(target), c_size_t(size), _BYTE)

    def swap(self, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        """Starts sends and receives together. Between two ranks, they pair up by their order."""
        _call("ncclGroupStart")
        try:
            for name, messages in (("ncclSend", sends), ("ncclRecv", receives)):
                for rank, address, size in messages:
                    self._queue(name, c_void_p(address), c_size_t(size), _BYTE, rank)
        finally:
            _call("ncclGroupEnd")

    def all_reduce(self, source: int, target: int, count: int, dtype: str) -> None:
        self._queue("ncclAllReduce", c_void_p(source), c_void_p(target), c_size_t(count), DATA_TYPES[dtype], _SUM)

    def abort(self) -> None:
        """Frees it without waiting for any peer. Afterwards nothing writes to the buffers of its last transfer."""
        if self._handle:
            handle, self._handle = self._handle, c_void_p()
            _call("ncclCommAbort", handle)
            while not self._gpu.is_idle():
                time.sleep(0.001)

    def _queue(self, name: str, *arguments: object) -> None:
        _call(name, *arguments, self._handle, self._gpu.stream)

    def wait(self) -> None:
        """Returns when the communicator has started, or the transfer under way has ended."""
        state, patience = c_int(), time.monotonic() + _SPIN_SECONDS
        while True:
            # Until the communicator is ready, its kernel may not be on the stream yet, so the order matters.
            _call("ncclCommGetAsyncError", self._handle, byref(state))
            connecting = _checked("NCCL", state.value) == _IN_PROGRESS
            if not connecting and self._gpu.is_idle():
                break
            self._watch(connecting)
            if time.monotonic() > patience:
                time.sleep(0.0001)
        _call("ncclCommGetAsyncError", self._handle, byref(state))  # A failure can also end a kernel.
        _checked("NCCL", state.value)


def _call(name: str, *arguments: object) -> None:
    _checked(name, getattr(libraries.load(libraries.NCCL), name)(*arguments))


def _checked(what: str, result: int) -> int:
    if result in (0, _IN_PROGRESS):
        return result
    library = libraries.load(libraries.NCCL)
    library.ncclGetErrorString.restype = library.ncclGetLastError.restype = c_char_p
    said = b": ".join(filter(None, [library.ncclGetErrorString(result), library.ncclGetLastError(None)]))
    raise NcclError(f"{what} failed: {said.decode(errors='replace').strip()}")
