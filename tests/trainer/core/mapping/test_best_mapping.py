import itertools
import random

from hypothesis import given, settings
from hypothesis import strategies as st

from virtualflow.core.mapping.best_mapping import Speed, best_mapping, fastest
from virtualflow.core.mapping.mapping import Mapping
from virtualflow.core.mapping.tree import block_count, blocks

SPEEDS = st.builds(Speed, st.integers(1, 40), st.sampled_from([1, 1, 2, 3]), st.integers(0, 30))


def true_time(counts, speeds, transfer):
    mapping = Mapping(counts)
    depth = max(len(blocks(mapping.nodes(rank), sum(counts))) for rank in range(len(counts)))
    return max(speed.time(count) for speed, count in zip(speeds, counts, strict=True)) + transfer * (depth + 1)


def test_blocks_are_counted_right():
    for nodes in range(1, 40):
        for start, stop in itertools.combinations(range(nodes + 1), 2):
            assert block_count(start, stop, nodes) == len(blocks(range(start, stop), nodes))


@settings(deadline=None, max_examples=250)
@given(st.lists(SPEEDS, min_size=1, max_size=4), st.integers(0, 14), st.sampled_from([0, 1, 5, 20, 500]))
def test_no_mapping_is_better(speeds, spare, transfer):
    nodes = len(speeds) + spare
    counts = best_mapping(speeds, nodes, transfer).counts
    assert sum(counts) == nodes and min(counts) >= 1
    cuts = itertools.combinations(range(1, nodes), len(speeds) - 1)
    others = ([b - a for a, b in itertools.pairwise([0, *cut, nodes])] for cut in cuts)
    assert true_time(counts, speeds, transfer) == min(true_time(other, speeds, transfer) for other in others)


def test_a_large_group_gets_a_whole_mapping_that_is_no_worse_than_the_even_one():
    chance = random.Random(0)
    for nodes, transfer in itertools.product((256, 257, 1000, 4096), (0, 100, 10**5)):
        speeds = [Speed(chance.randint(1000, 7000)) for _ in range(256)]
        counts = best_mapping(speeds, nodes, transfer).counts
        assert sum(counts) == nodes and min(counts) >= 1
        assert true_time(counts, speeds, transfer) <= true_time(Mapping.even(nodes, 256).counts, speeds, transfer)


def test_shares_follow_speed_and_may_be_empty_if_that_is_allowed():
    assert fastest([Speed(4), Speed(10), Speed(10)], 18).counts == (10, 4, 4)
    assert fastest([Speed(1), Speed(99)], 8).counts == (7, 1)
    assert fastest([Speed(1), Speed(99)], 8, least=0).counts == (8, 0)
