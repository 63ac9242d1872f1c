import pytest

from virtualflow.core.audit.turns import turn_of
from virtualflow.core.mapping.mapping import Mapping


@pytest.mark.parametrize("counts", [(1, 1), (4, 4), (5, 3, 1), (16, 16, 16, 16), (6, 10, 9)])
def test_each_node_is_checked_by_another_member_within_as_many_turns_as_its_worker_has_nodes(counts):
    mapping, ranks = Mapping(counts), range(len(counts))
    rounds = [
        [turn_of(rank, ["a"] * len(counts), mapping, n, False) for rank in ranks] for n in range(7, 7 + max(counts))
    ]
    for turns in rounds:
        assert sorted(t.own[0] for t in turns) == sorted(t.checked[0] for t in turns)
        assert not any(turns[rank].checked[0] in mapping.nodes(rank) for rank in ranks)
    for rank, count in enumerate(counts):
        assert sorted(turns[rank].own[0] for turns in rounds[:count]) == list(mapping.nodes(rank))


def test_members_check_only_their_like():
    turns = [turn_of(rank, "abac", Mapping((2, 2, 3, 1)), 0, True) for rank in range(4)]
    assert turns == [(range(2), range(4, 7)), (range(0), range(0)), (range(4, 7), range(2)), (range(0), range(0))]
