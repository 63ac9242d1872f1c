import itertools
from collections import defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.scaling import Traffic, fewest_transfers
from virtualflow.core.mapping.mapping import Mapping
from virtualflow.core.mapping.routes import Routes
from virtualflow.core.mapping.tally import Tally, pairing
from virtualflow.core.mapping.tree import fold

COUNTS = st.lists(st.integers(1, 13), min_size=2, max_size=12)


def ratios(mapping):
    """What each member sends, against a ring."""
    routes = Routes(mapping)
    return [routes.load(rank)[0] * routes.size / (2 * routes.size - 2) for rank in range(routes.size)]


@settings(deadline=None, max_examples=300)
@given(COUNTS, st.booleans())
def test_round_by_round_every_member_comes_by_the_total_and_sends_only_what_it_has(counts, direct):
    routes = Routes(Mapping(counts), direct)
    ranks = range(len(counts))
    lists = [routes.transfers(rank) for rank in ranks]
    everyones = {transfer for own in lists for transfer in own}
    assert all(transfer in lists[transfer.sender] and transfer in lists[transfer.receiver] for transfer in everyones)
    finishing = pairing(tuple(routes.tops), sum(counts)).partners
    held = [defaultdict(set) for _ in ranks]

    def take(rank, block, units):
        held[rank][block].update(units)
        if other := routes.partners[rank].get(block) or finishing.get(block):
            both = range(min(block.start, other.start), max(block.stop, other.stop))
            take(rank, both, held[rank][block] & held[rank][other])

    for rank in ranks:
        for block in routes.blocks[rank]:
            take(rank, block, routes.units)
    for _, transfers in itertools.groupby(sorted(everyones, key=lambda t: t.round), lambda t: t.round):
        transfers = list(transfers)
        assert all(held[t.sender][t.block].issuperset(t.units) for t in transfers)
        for transfer in transfers:
            take(transfer.receiver, transfer.block, transfer.units)
    assert all(own[routes.nodes] == set(routes.units) for own in held)


@settings(deadline=None, max_examples=100)
@given(st.lists(st.integers(1, 9), min_size=2, max_size=5))
def test_no_choice_of_who_adds_what_sends_less(counts):
    routes, size = Routes(Mapping(counts)), len(counts)

    def at_each_rank(left, right):
        return [sum(min(half[rank], min(half) + 1) for half in (left, right)) for rank in range(size)]

    leaves = [(b, [int(r != rank) for r in range(size)]) for rank in range(size) for b in routes.blocks[rank]]
    [(_, fewest)] = fold(leaves, sum(counts), at_each_rank)
    assert sum(routes.load(rank)[0] for rank in range(size)) == pytest.approx(min(fewest) + size - 1)


@pytest.mark.parametrize(("nodes", "workers"), [(8, 2), (8, 8), (8, 5), (8, 7), (24, 3), (256, 64), (256, 192)])
def test_with_a_block_each_members_send_what_a_ring_does(nodes, workers):
    assert ratios(Mapping.even(nodes, workers)) == pytest.approx([1] * workers)


@pytest.mark.parametrize(("nodes", "workers"), [(64, 24), (256, 100)])
def test_the_busiest_member_sends_at_most_a_quarter_more_with_three_nodes_each(nodes, workers):
    assert max(ratios(Mapping.even(nodes, workers))) <= 1.25


@pytest.mark.parametrize(("nodes", "workers", "most"), [(16, 3, 6), (16, 3, 7), (16, 5, 4), (32, 3, 11), (32, 3, 13)])
def test_the_benchmarks_floor_is_the_least_that_any_mapping_sends(nodes, workers, most):
    mappings = [each for each in itertools.product(range(1, most + 1), repeat=workers) if sum(each) == nodes]
    least = min(Traffic.of(Mapping(counts)).mean * workers for counts in mappings)
    assert fewest_transfers(nodes, workers, most) == pytest.approx(least)


def test_a_first_mapping_computes_as_fast_as_the_even_one_and_sends_no_more():
    for nodes, workers in itertools.product((16, 24, 64), range(2, 13)):
        even, aligned = Mapping.even(nodes, workers), Mapping.aligned(nodes, workers)
        assert (sum(aligned.counts), max(aligned.counts)) == (nodes, max(even.counts)) and min(aligned.counts)
        assert aligned == even or sum(ratios(aligned)) <= sum(ratios(even)) + 1e-9


@pytest.mark.parametrize("counts", [(24,) * 8 + (16,) * 4, (12,) * 16 + (8,) * 8, Mapping.aligned(256, 48).counts])
def test_the_busiest_member_sends_at_most_a_quarter_more_with_two_blocks_each(counts):
    assert max(ratios(Mapping(counts))) <= 1.25


@given(st.integers(1, 20).flatmap(lambda nodes: st.permutations(list(itertools.product(range(nodes), "ab")))))
def test_a_tally_keeps_the_trees_order_whatever_comes_first(arrivals):
    nodes, totals = len(arrivals) // 2, {}
    singles = tuple(range(node, node + 1) for node in range(nodes))
    tally = Tally(pairing(singles, nodes).partners, lambda *both: both, lambda _, values: totals.update(values))
    for node, key in arrivals:
        tally.put(singles[node], {key: node})
    [(_, expected)] = fold(zip(singles, range(nodes), strict=True), nodes, lambda *both: both)
    assert totals == {"a": expected, "b": expected}
