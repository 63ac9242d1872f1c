from hypothesis import given
from hypothesis import strategies as st

from virtualflow.core.mapping.mapping import Mapping, node_examples


@given(st.integers(0, 5000), st.integers(1, 300))
def test_virtual_nodes_take_every_example_once_and_evenly(batch_size, virtual_nodes):
    slices = [node_examples(batch_size, virtual_nodes, node) for node in range(virtual_nodes)]

    assert [row for rows in slices for row in rows] == list(range(batch_size))
    assert max(map(len, slices)) - min(map(len, slices)) <= 1


@given(st.integers(1, 300).flatmap(lambda nodes: st.tuples(st.just(nodes), st.integers(1, nodes))))
def test_workers_take_every_virtual_node_once_and_evenly(sizes):
    virtual_nodes, workers = sizes
    mapping = Mapping.even(virtual_nodes, workers)

    assert [node for rank in range(workers) for node in mapping.nodes(rank)] == list(range(virtual_nodes))
    assert 1 <= min(mapping.counts) >= max(mapping.counts) - 1
