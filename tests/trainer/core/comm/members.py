"""A group whose members are threads of this process, for tests of the exchange on any back end."""

import functools
import itertools
import tempfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed

import numpy as np
import pytest

from testbed.ports import free_port
from virtualflow.core.comm import exchange, local_mesh, mesh_exchange, nccl_exchange, shared_memory
from virtualflow.core.comm.local_mesh import LocalMesh
from virtualflow.core.comm.mesh import Endpoint, Mesh
from virtualflow.core.comm.sockets import MeshSockets
from virtualflow.core.executor import Executor, current_listener
from virtualflow.core.mapping.mapping import Mapping
from virtualflow.core.summands import RepeatedRows, Rows, to_tree
from virtualflow.core.task import Overlap

HOST = "127.0.0.1"
numbers = itertools.count(1)


@functools.cache
def mesh_of(rank):
    """Returns a member's mesh, which uses TCP and so encrypts."""
    return Mesh(rank, free_port(), MeshSockets(HOST))


@functools.cache
def socket_folder():
    return tempfile.TemporaryDirectory()  # The path of pytest's own is too long for a Unix socket.


@functools.cache
def local_mesh_of(rank):
    """Returns a member's mesh as in a local job, but with a ring that is soon full."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shared_memory, "RING_BYTES", 2560)
        return LocalMesh(rank, rank, MeshSockets(socket_folder().name))


def form(meshes, number):
    addresses = [socket_folder().name if isinstance(mesh, LocalMesh) else HOST for mesh in meshes]
    members = [Endpoint(i, addresses[i], mesh.port, mesh.prepare(len(meshes))) for i, mesh in enumerate(meshes)]
    for mesh in meshes:
        mesh.form(number, members)


def in_group(size, work, is_local=False):
    """Forms a new group, and returns `work(rank)` of each member."""
    form(meshes := list(map(local_mesh_of if is_local else mesh_of, range(size))), number := next(numbers))
    with ThreadPoolExecutor(size) as pool:
        try:
            futures = [pool.submit(work, rank) for rank in range(size)]
            for future in as_completed(futures, timeout=30):
                future.result()  # The first error is the cause. The other members would wait for ever.
            return [future.result() for future in futures]
        finally:
            for mesh in meshes:
                mesh.abort(number)


class AsNccl:
    """Lets NCCL's exchange run on ZeroMQ, where its sums are real. As there, messages pair up by their order alone."""

    TRANSFER = 2**40

    def __init__(self, mesh, tensors):
        self._mesh, self._tensors, self._awaited, self._counts = mesh, tensors, [], Counter()

    def _label(self, *key):
        self._counts[key] += 1
        return b"%d" % self._counts[key]

    def start(self, sends, receives):
        assert not self._awaited
        self._to_self = []
        for rank, (vector, start, length) in sends:
            data = self._tensors.to_host(vector)[start : start + length].tobytes()
            if rank == self._mesh.rank:
                self._to_self.append(data)
            else:
                self._mesh.send(rank, self.TRANSFER, self._label("to", rank), data)
        self._awaited = [((rank, self._label("from", rank)), length, dtype) for rank, length, dtype in receives]

    def wait(self):
        awaited, self._awaited = self._awaited, []
        return [self._tensors.from_host(np.frombuffer(self._read(key), t).reshape(n)) for key, n, t in awaited]

    def _read(self, key):
        if key[0] == self._mesh.rank:
            return self._to_self.pop(0)
        while key not in self._mesh.received(self.TRANSFER):
            self._mesh.wait()
        return self._mesh.received(self.TRANSFER).pop(key).read()

    def all_gather(self, vector):
        ranks, length = range(self._mesh.size), vector.shape[0]
        self.start([(r, (vector, 0, length)) for r in ranks], [(r, length, self._tensors.dtype(vector)) for r in ranks])
        return self.wait()

    def padded(self, vector, length):
        return self._tensors.from_host(np.pad(self._tensors.to_host(vector), (0, length - vector.shape[0])))

    def note_success(self):
        pass

    def confirm(self, words=()):
        rows = self.all_gather(self._tensors.from_host(np.array([0, *words], np.int64)))
        return [self._tensors.to_host(row).tolist()[1:] for row in rows]


def exchange_on(engine, backend, mapping, rank, mesh=None):
    mesh = mesh or (local_mesh_of if engine == "local" else mesh_of)(rank)
    if engine == "nccl":
        return nccl_exchange.NcclExchange(AsNccl(mesh, backend.tensors), backend, mapping, rank, lambda: None)
    return mesh_exchange.MeshExchange(mesh, backend, mapping, rank, lambda: None)


def bits(backend, sums):
    arrays = [each[1:] if isinstance(each, tuple) else [each] for each in to_tree(backend.tensors, sums)]
    return [array.tobytes() for array in itertools.chain(*arrays)]


def assert_members_get_the_bits_of_a_lone_worker(backend, engine, counts, length, seed):
    mapping, random = Mapping(counts), np.random.default_rng(seed)
    # Each element has its own scale, down to denormal numbers.
    values = random.normal(size=(mapping.virtual_nodes, length)) * 10.0 ** random.integers(-42, 8, length)
    values, tensor = values.astype(np.float32), backend.tensors.from_host
    indexes = [random.permutation(40)[: random.integers(0, 30)] for _ in values]

    def compute(node):
        rows = (RepeatedRows if engine == "nccl" else Rows)(
            tensor(indexes[node]), tensor(np.resize(values[node], [len(indexes[node]), 3]))
        )
        vectors = [tensor(values[node][start::2].copy()) for start in (0, 1, 0)]
        if listener := current_listener():
            listener({3: vectors[2]})
        return [*vectors[:2], tensor(np.array([node, 2**40])), vectors[2], rows]

    def work(rank):
        ours, executor = exchange_on(engine, backend, mapping, rank), Executor(backend)
        ours.check()
        overlap, lock = Overlap([[3], [1, 2]], in_place=True), threading.Lock()

        def offer(block, vectors):
            with lock:
                ours.offer(overlap, block, vectors)

        offers = (rank + seed) % 3  # Members need not offer alike.
        for _ in range(2):
            partials = executor.sums(compute, mapping.nodes(rank), mapping.virtual_nodes, offer if offers else None)
            sums, words = ours.sum(partials, [rank, 2**24 - 1], overlap)
        return bits(backend, sums), words

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(exchange, "GATHER_ELEMENTS", 0)
        patch.setattr(nccl_exchange, "CHUNK_ELEMENTS", 256)
        patch.setattr(mesh_exchange, "CHUNK_ELEMENTS", 256)
        patch.setattr(Mesh, "part_bytes", 512)
        patch.setattr(LocalMesh, "part_bytes", 1024)
        patch.setattr(local_mesh, "LEAST_BYTES", 64)
        results = in_group(len(counts), work, engine == "local")

    [alone] = Executor(backend).sums(compute, range(mapping.virtual_nodes), mapping.virtual_nodes)
    assert results == [(bits(backend, alone), [[rank, 2**24 - 1] for rank in range(len(counts))])] * len(counts)
