import itertools
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from testbed.ports import free_port
from virtualflow.backends.tensorflow.step.executor import Executor
from virtualflow.backends.tensorflow.step.functions.gradient_hooks import current_listener
from virtualflow.backends.tensorflow.step.sums import HOST as HOST_DEVICE
from virtualflow.backends.tensorflow.step.sums import RepeatedRows, Rows
from virtualflow.core.comm import exchange, mesh_exchange, nccl_exchange
from virtualflow.core.comm.mesh import Endpoint
from virtualflow.core.comm.sockets import MeshSockets
from virtualflow.core.comm.zeromq import ZeroMQEngine
from virtualflow.core.errors import EngineError
from virtualflow.core.group.solo_group import SoloGroup
from virtualflow.core.mapping.mapping import Mapping
from virtualflow.core.task import Overlap

HOST = "127.0.0.1"
numbers = itertools.count(1)


@pytest.fixture(scope="module")
def engines():
    """Over TCP, and so encrypted."""
    return [ZeroMQEngine(worker, free_port(), MeshSockets(HOST)) for worker in range(9)]


def in_group(engines, work):
    number = next(numbers)
    members = [
        Endpoint(worker, HOST, engine.port, engine.mesh.prepare(len(engines))) for worker, engine in enumerate(engines)
    ]
    for engine in engines:
        engine.form(number, members)
    with ThreadPoolExecutor(len(engines)) as pool:
        try:
            return list(pool.map(work, range(len(engines)), timeout=60))
        finally:
            for engine in engines:
                engine.abort(number)


class AsNccl:
    """Lets NCCL's exchange run on ZeroMQ, where its sums are real. As there, messages pair up by their order alone."""

    device = HOST_DEVICE

    def __init__(self, engine):
        self._mesh, self._awaited, self._counts = engine.mesh, [], Counter()
        self.all_gather, self.all_to_all = engine.all_gather, engine.all_to_all

    def _label(self, *key):
        self._counts[key] += 1
        return b"%d" % self._counts[key]

    def start(self, sends, receives):
        assert not self._awaited
        for rank, (vector, start, length) in sends:
            self._mesh.send(rank, 2**40, self._label("to", rank), vector.numpy()[start : start + length].tobytes())
        self._awaited = [((rank, self._label("from", rank)), length, dtype) for rank, length, dtype in receives]

    def wait(self):
        awaited, self._awaited = self._awaited, []
        while not all(key in self._mesh.received(2**40) for key, *_ in awaited):
            self._mesh.wait()
        inbox = self._mesh.received(2**40)
        return [tf.constant(np.frombuffer(inbox.pop(key).read(), t.as_numpy_dtype).reshape(n)) for key, n, t in awaited]

    def confirm(self, words=()):
        return [row.numpy().tolist()[1:] for row in self.all_gather(tf.constant([0, *words], tf.int64))]


EXCHANGES = {
    "mesh": mesh_exchange.MeshExchange,
    "nccl": lambda engine, *rest: nccl_exchange.NcclExchange(AsNccl(engine), *rest),
}


def bits(sums):
    return [part.numpy().tobytes() for part in tf.nest.flatten(sums)]


@pytest.mark.parametrize("kind", EXCHANGES)
@settings(deadline=None, max_examples=40)
@given(st.lists(st.integers(1, 7), min_size=2, max_size=9), st.integers(2, 900), st.integers(0, 2**32))
def test_every_member_gets_the_bits_of_a_lone_worker(engines, kind, counts, length, seed):
    mapping, executor, random = Mapping(counts), Executor(1), np.random.default_rng(seed)
    # Each element has its own scale, down to denormal numbers.
    values = random.normal(size=(mapping.virtual_nodes, length)) * 10.0 ** random.integers(-42, 8, length)
    indexes = [random.permutation(40)[: random.integers(0, 30)] for _ in values]

    def compute(node):
        rows = (RepeatedRows if kind == "nccl" else Rows)(
            tf.constant(indexes[node]), tf.constant(np.resize(values[node], [len(indexes[node]), 3]), tf.float32)
        )
        vectors = [tf.constant(values[node][start::2], tf.float32) for start in (0, 1, 0)]
        if listener := current_listener():
            listener({3: vectors[2]})
        return [*vectors[:2], tf.constant([node, 2**40], tf.int64), vectors[2], rows]

    def work(rank):
        ours = EXCHANGES[kind](engines[rank], mapping, rank, lambda: None)
        ours.check()
        overlap = Overlap([[3], [1, 2]])
        offer = partial(ours.offer, overlap) if (rank + seed) % 3 else None  # Members need not offer alike.
        for _ in range(2):
            partials = executor.sums(compute, mapping.nodes(rank), mapping.virtual_nodes, offer)
            sums, words = ours.sum(partials, [rank, 2**24 - 1], overlap)
        return bits(sums), words

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(exchange, "BUCKET_ELEMENTS", 256)
        patch.setattr(exchange, "GATHER_ELEMENTS", 0)
        patch.setattr(nccl_exchange, "BUCKET_ELEMENTS", 256)
        patch.setattr(mesh_exchange, "PART_BYTES", 512)
        results = in_group(engines[: len(counts)], work)

    alone = bits(SoloGroup(mapping.virtual_nodes, executor).sum(compute).sums)
    assert results == [(alone, [[rank, 2**24 - 1] for rank in range(len(counts))])] * len(counts)


def test_an_inexact_sum_is_close_and_the_same_on_all_members(engines, monkeypatch):
    monkeypatch.setattr(exchange, "GATHER_ELEMENTS", 0)
    mapping, values = Mapping([3, 3, 1]), np.random.default_rng(0).normal(size=(7, 99)).astype("float32")

    def work(rank):
        partials = Executor(2, exact=False).sums(lambda node: [tf.constant(values[node])], mapping.nodes(rank), 7)
        assert len(partials) == 1
        return mesh_exchange.MeshExchange(engines[rank], mapping, rank, lambda: None, exact=False).sum(partials, [rank])

    results = in_group(engines[:3], work)
    assert [(bits(sums), words) for sums, words in results] == [(bits(results[0][0]), [[0], [1], [2]])] * 3
    np.testing.assert_allclose(results[0][0][0], values.sum(0), atol=1e-5)


def test_bytes_of_unequal_lengths_reach_everyone(engines, monkeypatch):
    monkeypatch.setattr(exchange, "BUCKET_ELEMENTS", 4)
    data = [b"", b"abc", bytes(range(97))]

    def work(rank):
        ours = mesh_exchange.MeshExchange(engines[rank], Mapping([1, 1, 1]), rank, lambda: None)
        return ours.share(bytearray(data[rank]), 97)

    for shared in in_group(engines[:3], work):
        assert [got[: len(sent)] for got, sent in zip(shared, data, strict=True)] == data


def test_members_that_disagree_on_ranks_fail_the_known_answer_check(engines):
    def work(rank):
        with pytest.raises(EngineError, match="wrong answer"):
            mesh_exchange.MeshExchange(engines[rank], Mapping([1, 1]), 1 - rank, lambda: None).check()

    in_group(engines[:2], work)


def test_a_late_abort_does_not_touch_the_next_group(engines):
    def work(rank):
        engines[rank].abort(earlier)
        return np.array(engines[rank].all_gather(tf.constant([rank]))).tolist()

    earlier = next(numbers)
    assert in_group(engines[:2], work) == [[[0], [1]]] * 2
