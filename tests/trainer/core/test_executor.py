import contextlib
import threading

import numpy as np
import pytest

from testbed.numpy_training.backend import Cpu, numpy_backend
from virtualflow.core.executor import Executor, current_listener
from virtualflow.core.mapping.tree import fold
from virtualflow.core.summands import RepeatedRows, Rows

VALUES = np.random.default_rng(0).normal(size=(11, 50)).astype(np.float32)


@pytest.mark.parametrize("devices", [Cpu(), Cpu(threads=3), Cpu(count=2), Cpu(count=3)], ids=str)
@pytest.mark.parametrize("nodes", [range(11), range(3, 10), range(4, 5)], ids=str)
def test_blocks_have_the_trees_bits_on_any_threads_and_devices(devices, nodes):
    sums = Executor(numpy_backend(devices)).sums(lambda node: [VALUES[node]], nodes, len(VALUES))

    expected = fold(((range(node, node + 1), VALUES[node]) for node in nodes), len(VALUES), np.add)
    assert [vector.tobytes() for [vector] in sums] == [vector.tobytes() for _, vector in expected]


def test_each_device_runs_a_consecutive_share_of_the_nodes():
    here = threading.local()

    class Noting(Cpu):
        @contextlib.contextmanager
        def using(self, device):
            here.device = device
            yield

    executor, nodes = Executor(numpy_backend(Noting(count=3))), range(2, 9)
    assert executor.map(lambda node: here.device, nodes) == [0, 0, 0, 1, 1, 2, 2]
    assert [executor.device_of(node, nodes) for node in nodes] == [0, 0, 0, 1, 1, 2, 2]
    assert executor.on_device(2, lambda: here.device) == 2
    assert executor.idleness(nodes) is None and "3 devices but 2 virtual node" in executor.idleness(range(2))


def test_a_vector_that_the_last_node_hands_over_is_offered_before_that_node_ends():
    events = []

    def compute(node):
        if listener := current_listener():
            listener({1: VALUES[node]})
        events.append(f"node {node} ends")
        return [VALUES[node], VALUES[node]]

    Executor(numpy_backend()).sums(compute, range(2), 2, lambda block, vectors: events.append(list(vectors)))
    assert events == ["node 0 ends", [1], "node 1 ends", [0]]
    assert current_listener() is None


@pytest.mark.parametrize(
    ("kind", "indexes", "values"), [(Rows, [0, 1, 7], [1, 1, 4]), (RepeatedRows, [0, 7, 1, 7], [1, 2, 1, 2])]
)
def test_rows_are_added_by_their_kind_and_keep_it_through_host_memory(kind, indexes, values):
    executor = Executor(numpy_backend())
    [sums] = executor.sums(lambda node: [VALUES[node], kind(np.array([node, 7]), np.array([1.0, 2.0]))], range(2), 2)

    _, rows = executor.from_tree(executor.to_tree(sums))
    assert (type(rows), rows.indexes.tolist(), rows.values.tolist()) == (kind, indexes, values)
