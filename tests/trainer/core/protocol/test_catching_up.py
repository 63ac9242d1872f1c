import pytest

from virtualflow.core.protocol.catching_up import Chase, group_should_wait


@pytest.mark.parametrize(
    ("behind", "now", "waits"),
    [
        pytest.param(20, Chase(5, 5, 25), False, id="too early to tell"),
        pytest.param(20, Chase(12, 10, 22), False, id="gaining fast"),
        pytest.param(20, Chase(12, 10, 29), True, id="gaining slowly, and the pause is short"),
        pytest.param(2000, Chase(12, 10, 2007), False, id="gaining slowly, and the pause would be long"),
        pytest.param(2000, Chase(12, 10, 2010), True, id="not gaining at all"),
        pytest.param(2, Chase(12, 10, 10), False, id="there"),
    ],
)
def test_the_group_waits_only_for_a_newcomer_that_would_hardly_catch_up(behind, now, waits):
    assert group_should_wait(Chase(0, 0, behind), now) is waits
