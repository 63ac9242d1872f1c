from itertools import permutations

import pytest

from tests.trainer.protocol.builders import orders
from virtualflow.protocol.board_messages import Hello
from virtualflow.protocol.journal import Journal
from virtualflow.protocol.state_copy import plan_state_copy

CHIEF, DONOR = 2, 0
MEMBERSHIP = orders(1, members=[CHIEF, 3, 1], donors=[DONOR]).membership


def hello(tick, checksum=None):
    return Hello(tick=tick, checksum=checksum, fingerprint={}, numerics={}, summary=Journal().summary(), port=0)


@pytest.mark.parametrize(
    ("hellos", "source", "receivers"),
    [
        pytest.param({1: hello(5), CHIEF: hello(5), 3: hello(5)}, CHIEF, [], id="all level"),
        pytest.param({1: hello(5), CHIEF: hello(5), 3: hello(-1)}, CHIEF, [3], id="a newcomer"),
        pytest.param({1: hello(5), CHIEF: hello(5), 3: hello(6)}, 3, [CHIEF, 1], id="one is a tick ahead"),
        pytest.param({1: hello(5), CHIEF: hello(-1), 3: hello(5)}, 1, [CHIEF], id="a tie without the chief"),
        pytest.param({1: hello(0, "a"), CHIEF: hello(0, "b"), 3: hello(0, "b")}, CHIEF, [1], id="checksums differ"),
        pytest.param({1: hello(-1), CHIEF: hello(-1), 3: hello(-1)}, CHIEF, [3, 1], id="nobody holds the state"),
        pytest.param({1: hello(5), CHIEF: hello(5), 3: hello(5), DONOR: hello(4)}, CHIEF, [], id="a donor is behind"),
        pytest.param(
            {1: hello(5), CHIEF: hello(5), 3: hello(-1), DONOR: hello(6)}, DONOR, [CHIEF, 3, 1], id="a donor is ahead"
        ),
    ],
)
def test_members_that_differ_copy_from_whoever_is_furthest_on(hellos, source, receivers):
    # Each worker lists its own hello first, and all must come to the same plan.
    for order in permutations(hellos.items()):
        assert plan_state_copy(MEMBERSHIP, dict(order)) == (source, receivers)
