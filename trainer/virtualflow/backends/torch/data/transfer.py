"""Hands a value from a loader process to its worker, in one file in memory whose descriptor goes over a socket.

PyTorch's own way takes a descriptor for each tensor, which is too many for a list of examples, and room in /dev/shm.
"""

import errno
import io
import mmap
import pickle
import socket
import sys
import tempfile
from multiprocessing.connection import Connection
from typing import Any

import torch

from virtualflow.backends.torch.data.nesting import bytes_of, is_dense, tensor_from
from virtualflow_api.memory_file import memfd_create

_ALIGNMENT = 64


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and is_dense(value) and not (value.requires_grad or value.is_quantized):
            return tensor_from, (pickle.PickleBuffer(bytes_of(value)), value.dtype, tuple(value.shape))  # type: ignore[arg-type]
        return NotImplemented


def send(connection: Connection, value: Any) -> None:
    """If the value cannot be pickled, it raises that error and sends nothing."""
    outline, spans = io.BytesIO(), []
    buffers: list[pickle.PickleBuffer] = []
    _Pickler(outline, protocol=5, buffer_callback=buffers.append).dump(value)
    with open(memfd_create("batch"), "wb") if sys.platform == "linux" else tempfile.TemporaryFile() as file:
        for data in (outline.getbuffer(), *(buffer.raw() for buffer in buffers)):
            spans.append((file.tell(), len(data)))
            file.write(data)
            file.write(bytes(-len(data) % _ALIGNMENT))
        start = file.tell()
        file.write(pickle.dumps(spans) + start.to_bytes(8))
        file.flush()
        # From Python 3.14 on, multiprocessing's `send_handle` waits for a reply, and would take a request for it.
        with _socket_of(connection) as channel:
            socket.send_fds(channel, [b"1"], [file.fileno()])


def receive(connection: Connection) -> Any:
    """Returns the value, whose tensors lie in the file. Raises `EOFError` if the sender has ended."""
    with _socket_of(connection) as channel:
        mark, descriptors, _, _ = socket.recv_fds(channel, 1, 1)
    if not mark:
        raise EOFError
    if not descriptors:
        raise OSError(errno.EMFILE, "A batch cannot be received, since this process has too many open files")
    with open(descriptors[0], "rb") as file:
        data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    spans = pickle.loads(data[int.from_bytes(data[-8:]) :])
    outline, *buffers = (data[start : start + size] for start, size in spans)
    return pickle.loads(outline, buffers=buffers)


def _socket_of(connection: Connection) -> socket.socket:
    return socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)
