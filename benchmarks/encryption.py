"""Measures the processor time that both ends spend on sending a GB over loopback, and that of the cipher alone.

python -m benchmarks.encryption
"""

import argparse
import time

import numpy as np

from benchmarks.race import spread
from testbed.ports import free_port
from virtualflow.core.comm.encryption import NONCE_BYTES, TAG_BYTES, Cipher, new_secret
from virtualflow.core.comm.heap import keep_freed_buffers
from virtualflow.core.comm.mesh import Endpoint, Mesh
from virtualflow.core.comm.sockets import MeshSockets

HOST = "127.0.0.1"
STEP_BYTES = 16 << 20


def pair() -> list[Mesh]:
    meshes = [Mesh(worker, free_port(), MeshSockets(HOST)) for worker in range(2)]
    members = [Endpoint(worker, HOST, mesh.port, mesh.prepare(2)) for worker, mesh in enumerate(meshes)]
    for mesh in meshes:
        mesh.form(1, members)
    return meshes


def seconds_of_the_cipher(size: int, total: int = 1 << 28) -> float:
    cipher, nonce = Cipher([new_secret()], 0, 0), bytes(NONCE_BYTES)
    plain, encrypted = (np.ones(length, np.uint8).data for length in (size, size + TAG_BYTES))
    started = time.process_time()
    for _ in range(total // size):
        cipher.encrypt(nonce, b"", plain, encrypted)
        cipher.decrypt(nonce, b"", encrypted, plain)
    return (time.process_time() - started) / (total / 1e9)


def seconds_for_a_gigabyte(sender: Mesh, receiver: Mesh, size: int, steps: int = 32) -> float:
    source, target = (np.ones((STEP_BYTES // size, size), np.uint8) for _ in range(2))
    started = time.process_time()
    for _ in range(steps):
        transfer, left = (sender.next_transfer(), receiver.next_transfer())[0], len(source)
        for index, part in enumerate(source):
            sender.send(1, transfer, b"%d" % index, part.data)
        while left:
            receiver.wait()
            while arrived := receiver.received(transfer):
                (_, label), payload = arrived.popitem()
                payload.read_into(target[int(label)].data)
                left -= 1
    return (time.process_time() - started) / (steps * STEP_BYTES / 1e9)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    keep_freed_buffers()
    meshes = pair()
    for size in (64 << 10, 1 << 20, 4 << 20):
        times = [(seconds_for_a_gigabyte(*meshes, size), seconds_of_the_cipher(size)) for _ in range(rounds)]
        cells = map(spread, zip(*times, strict=True))
        print(f"messages of {size >> 10} kB | in all, the cipher alone", *cells, sep=" | ", flush=True)
