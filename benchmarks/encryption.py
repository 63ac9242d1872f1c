"""Measures the processor time that both ends spend on sending a GB over loopback, with and without encryption.

python -m benchmarks.encryption
"""

import argparse
import time

import numpy as np

from benchmarks.race import spread
from testbed.ports import free_port
from virtualflow.core.comm.heap import keep_freed_buffers
from virtualflow.core.comm.mesh import Endpoint, Mesh
from virtualflow.core.comm.sockets import MeshSockets

HOST = "127.0.0.1"
STEP_BYTES = 16 << 20


def pair(encrypted: bool) -> list[Mesh]:
    meshes = [Mesh(worker, free_port(), MeshSockets(HOST)) for worker in range(2)]
    members = [Endpoint(worker, HOST, mesh.port, mesh.prepare(2)) for worker, mesh in enumerate(meshes)]
    for mesh in meshes:
        mesh.form(1, members)
        if not encrypted:  # The same sockets are then used as a local job uses its own.
            mesh._sockets.uses_tcp, mesh._ciphers_from = False, {}
    return meshes


def seconds_for_a_gigabyte(sender: Mesh, receiver: Mesh, size: int, steps: int = 64) -> float:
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
    pairs = pair(encrypted=False), pair(encrypted=True)
    for size in (64 << 10, 1 << 20, 4 << 20):
        plain, encrypted = np.array([[seconds_for_a_gigabyte(*each, size) for each in pairs] for _ in range(rounds)]).T
        cells = (spread(list(values)) for values in (plain, encrypted, encrypted - plain))
        print(f"messages of {size >> 10} kB | in the clear, encrypted, added", *cells, sep=" | ", flush=True)
