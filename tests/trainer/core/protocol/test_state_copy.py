from itertools import permutations

import pytest

from tests.trainer.core.protocol.builders import desired
from virtualflow.core.protocol.journal import Journal
from virtualflow.core.protocol.peer_messages import Handshake
from virtualflow.core.protocol.state_copy import plan_state_copy

CHIEF, LEAVER = 2, 0
MEMBERSHIP = desired(1, members=[CHIEF, 3, 1], leavers=[LEAVER]).membership


def handshake(iteration, checksum=None):
    return Handshake(
        iteration=iteration, checksum=checksum, fingerprint={}, numerics={}, summary=Journal().summary(), port=0
    )


@pytest.mark.parametrize(
    ("handshakes", "source", "receivers"),
    [
        pytest.param({1: handshake(5), CHIEF: handshake(5), 3: handshake(5)}, CHIEF, [], id="all level"),
        pytest.param({1: handshake(5), CHIEF: handshake(5), 3: handshake(-1)}, CHIEF, [3], id="a newcomer"),
        pytest.param(
            {1: handshake(5), CHIEF: handshake(5), 3: handshake(6)}, 3, [CHIEF, 1], id="one is an iteration ahead"
        ),
        pytest.param(
            {1: handshake(5), CHIEF: handshake(-1), 3: handshake(5)}, 1, [CHIEF], id="a tie without the chief"
        ),
        pytest.param(
            {1: handshake(0, "a"), CHIEF: handshake(0, "b"), 3: handshake(0, "b")}, CHIEF, [1], id="checksums differ"
        ),
        pytest.param(
            {1: handshake(-1), CHIEF: handshake(-1), 3: handshake(-1)}, CHIEF, [3, 1], id="nobody holds the state"
        ),
        pytest.param(
            {1: handshake(5), CHIEF: handshake(5), 3: handshake(5), LEAVER: handshake(4)},
            CHIEF,
            [],
            id="a leaver is behind",
        ),
        pytest.param(
            {1: handshake(5), CHIEF: handshake(5), 3: handshake(-1), LEAVER: handshake(6)},
            LEAVER,
            [CHIEF, 3, 1],
            id="a leaver is ahead",
        ),
    ],
)
def test_members_that_differ_copy_from_whoever_is_furthest_on(handshakes, source, receivers):
    # Each worker lists its own handshake first, and all must come to the same plan.
    for order in permutations(handshakes.items()):
        assert plan_state_copy(MEMBERSHIP, dict(order)) == (source, receivers)
