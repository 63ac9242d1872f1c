import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from testbed.numpy_training.backend import Cpu, numpy_backend
from tests.trainer.core.comm.members import (
    assert_members_get_the_bits_of_a_lone_worker,
    bits,
    exchange_on,
    in_group,
    mesh_of,
    numbers,
)
from virtualflow.core.comm import exchange, mesh_exchange, nccl_exchange
from virtualflow.core.errors import EngineError
from virtualflow.core.executor import Executor
from virtualflow.core.mapping.mapping import Mapping

BACKEND = numpy_backend()
on_each_engine = pytest.mark.parametrize("engine", ["mesh", "nccl"])


@on_each_engine
@settings(deadline=None, max_examples=40)
@given(st.lists(st.integers(1, 7), min_size=2, max_size=9), st.integers(2, 900), st.integers(0, 2**32))
def test_every_member_gets_the_bits_of_a_lone_worker(engine, counts, length, seed):
    assert_members_get_the_bits_of_a_lone_worker(BACKEND, engine, counts, length, seed)


@pytest.mark.parametrize("counts", [(4, 4), (5, 3), (1, 5, 2, 7, 3), (2,) * 8])
@pytest.mark.parametrize("length", [400, 2000], ids=["whole", "in parts"])
def test_those_bits_also_come_through_shared_memory_that_is_too_small_for_a_step(counts, length):
    assert_members_get_the_bits_of_a_lone_worker(BACKEND, "local", counts, length, seed=length)


def test_an_inexact_sum_is_close_and_the_same_on_all_members(monkeypatch):
    monkeypatch.setattr(exchange, "GATHER_ELEMENTS", 0)
    mapping, values = Mapping([3, 3, 1]), np.random.default_rng(0).normal(size=(7, 99)).astype("float32")
    backend = numpy_backend(Cpu(threads=2), exact=False)

    def work(rank):
        partials = Executor(backend).sums(lambda node: [values[node]], mapping.nodes(rank), 7)
        assert len(partials) == 1
        return exchange_on("mesh", backend, mapping, rank).sum(partials, [rank])

    results = in_group(3, work)
    expected = bits(backend, results[0][0]), [[0], [1], [2]]
    assert [(bits(backend, sums), words) for sums, words in results] == [expected] * 3
    np.testing.assert_allclose(results[0][0][0], values.sum(0), atol=1e-5)


@on_each_engine
def test_bytes_of_unequal_lengths_reach_everyone(engine, monkeypatch):
    monkeypatch.setattr(mesh_exchange, "CHUNK_ELEMENTS", 4)
    monkeypatch.setattr(nccl_exchange, "CHUNK_ELEMENTS", 4)
    data = [b"", b"abc", bytes(range(250)) * 4]

    def work(rank):
        return exchange_on(engine, BACKEND, Mapping([1, 1, 1]), rank).share(bytearray(data[rank]), 1000)

    for shared in in_group(3, work):
        assert [got[: len(sent)] for got, sent in zip(shared, data, strict=True)] == data


@on_each_engine
def test_members_that_disagree_on_ranks_fail_the_known_answer_check(engine):
    def work(rank):
        with pytest.raises(EngineError, match="wrong answer"):
            exchange_on(engine, BACKEND, Mapping([1, 1]), 1 - rank, mesh_of(rank)).check()

    in_group(2, work)


def test_a_late_abort_does_not_touch_the_next_group():
    def work(rank):
        mesh_of(rank).abort(earlier)
        return exchange_on("mesh", BACKEND, Mapping([1, 1]), rank).share_words([rank])

    earlier = next(numbers)
    assert in_group(2, work) == [[[0], [1]]] * 2


@pytest.mark.parametrize("engine", ["mesh", "nccl", "local"])
@pytest.mark.parametrize("counts", [(1, 1), (1, 3), (1, 1, 1)])
def test_an_empty_vector_that_is_alone_in_its_type_is_summed_too(engine, counts):
    mapping, vectors = Mapping(counts), [np.ones(3, np.float32), np.empty(0, np.int64)]

    def work(rank):
        partials = Executor(BACKEND).sums(lambda _: list(map(np.copy, vectors)), mapping.nodes(rank), sum(counts))
        sums, _ = exchange_on(engine, BACKEND, mapping, rank).sum(partials, [])
        return [(each.tolist(), each.dtype) for each in sums]

    expected = [([sum(counts)] * 3, np.float32), ([], np.int64)]
    assert in_group(len(counts), work, engine == "local") == [expected] * len(counts)
