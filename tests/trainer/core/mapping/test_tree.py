from hypothesis import given
from hypothesis import strategies as st

from virtualflow.core.mapping.mapping import Mapping
from virtualflow.core.mapping.tree import blocks, fold

mappings = st.lists(st.integers(0, 40), min_size=1, max_size=20).filter(any).map(Mapping)


def pair(left, right):
    """An addition that remembers its order, so that equal results mean equal bits for any numbers."""
    return left, right


def halve(nodes):
    if len(nodes) == 1:
        return nodes[0]
    half = 1 << ((len(nodes) - 1).bit_length() - 1)
    return halve(nodes[:half]), halve(nodes[half:])


@given(mappings)
def test_any_mapping_adds_in_the_order_of_one_fixed_tree(mapping):
    virtual_nodes, partials = mapping.virtual_nodes, []
    for rank in range(len(mapping.counts)):
        own = fold(((range(node, node + 1), node) for node in mapping.nodes(rank)), virtual_nodes, pair)
        assert [block for block, _ in own] == blocks(mapping.nodes(rank), virtual_nodes)
        assert len(own) <= 2 * virtual_nodes.bit_length()
        partials += own

    assert fold(partials, virtual_nodes, pair) == [(range(virtual_nodes), halve(range(virtual_nodes)))]


def test_a_sum_holds_only_a_logarithmic_number_of_gradients():
    alive = peak = 0

    class Gradient:
        def __init__(self, *_):
            nonlocal alive, peak
            alive += 1
            peak = max(peak, alive)

        def __del__(self):
            nonlocal alive
            alive -= 1

    fold(((range(node, node + 1), Gradient()) for node in range(1024)), 1024, Gradient)

    assert peak <= 10 + 3
