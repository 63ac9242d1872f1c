import pytest

from tests.operator.scheduling.claims import NOW, allocate, claim, timing
from virtualflow_operator.scheduling.scaling_model import ScalingModel

LINEAR, SERIAL = (1, 0, 0), (0.001, 0, 1)


def trained(name, steps_left=1000, step=LINEAR, granted=1, **fields):
    return claim(name, step=step, steps_left=steps_left, granted=granted, **fields)


CASES = {
    "priority: the more important goes first, and nobody passes the head": (
        [claim("a", 4, granted=4), claim("b", 1, arrival=0), claim("c", 8, priority=2)],
        8,
        [4, 0, 0],
    ),
    "priority: nobody is preempted": ([claim("a", 8, granted=8), claim("b", 1, priority=99)], 8, [8, 0]),
    "priority: a raised demand is met whole or not at all": (
        [claim("a", 8, granted=2), claim("b", 4, granted=2)],
        8,
        [2, 4],
    ),
    "priority: lost capacity costs the least important, down to what it must keep": (
        [
            claim("a", granted=4, priority=3),
            claim("b", granted=4, priority=2),
            claim("c", granted=4, can_checkpoint=False),
        ],
        6,
        [4, 0, 1],
    ),
    "fair: shares follow priority": ([claim("a", 8, 1, granted=8), claim("b", 8, 3)], 8, [2, 6]),
    "fair: what a small job leaves is shared again, in any count": (
        [claim("a", 1, 10), claim("b", 8), claim("c", 8)],
        11,
        [1, 5, 5],
    ),
    "fair: shares count units": ([claim("a", 8), claim("b", 8, units=2)], 8, [4, 2]),
    "fair: no admission that shrinks a more important job": ([claim("a", 8, 2, granted=8), claim("b")], 8, [8, 0]),
    "fair: an important job displaces only one that can checkpoint": (
        [claim("a", granted=1), claim("b", granted=1, can_checkpoint=False), claim("c", priority=2)],
        2,
        [0, 1, 1],
    ),
    "fair: no more jobs are displaced than must be": (
        [claim("a", 3, 2, floor=3, granted=3), claim("b", 1, granted=1), claim("c", 3, 5, floor=3)],
        4,
        [0, 1, 3],
    ),
    "efficient: the job that scales gets the rest": ([trained("a", step=(1, 0, 30)), trained("b")], 5, [1, 4]),
    "efficient: the job nearer its end gets the rest": ([trained("a", 9000), trained("b", 1000)], 5, [1, 4]),
    "efficient: the more important gets the rest": ([trained("a"), trained("b", priority=10)], 5, [1, 4]),
    "efficient: no worker that leaves the longest share as it is": ([trained("a", demand=7)], 8, [4]),
    "efficient: no worker for a step that is all serial": ([trained("a", step=SERIAL, granted=4)], 8, [1]),
    "efficient: no second worker that costs more in exchange": ([trained("a", step=(0.1, 1, 0))], 8, [1]),
    "efficient: no growth that would arrive too late": ([trained("a", steps_left=1)], 8, [1]),
    "efficient: no growth that saves less than its pause": ([trained("a", 10, pause_seconds=60)], 8, [1]),
    "efficient: a job near its end keeps what it has": ([trained("a", steps_left=1, granted=4)], 8, [4]),
    "efficient: a job of unknown length grows too": ([trained("a", None, steps_done=500)], 8, [4]),
    "efficient: a new job takes its floor, and only idle units beyond": (
        [trained("a", granted=4), claim("b", priority=10, arrival=NOW)],
        6,
        [4, 2],
    ),
    "efficient: a short job displaces a long one": ([trained("a", 10**6), claim("b", arrival=NOW)], 1, [0, 1]),
    "efficient: but not one that cannot checkpoint": (
        [trained("a", 10**6, can_checkpoint=False), claim("b", arrival=NOW)],
        1,
        [1, 0],
    ),
    "efficient: nor one that has only just resumed": (
        [trained("a", 10**6, since=NOW - 5), claim("b", arrival=NOW)],
        1,
        [1, 0],
    ),
    "efficient: only a job that can give way passes one that does not fit": (
        [
            trained("a", demand=1, can_checkpoint=False),
            claim("b", floor=4, arrival=0),
            claim("c", 1, can_checkpoint=False),
            claim("d", 1),
        ],
        4,
        [1, 0, 0, 1],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_policy(case):
    claims, capacity, expected = CASES[case]
    assert list(allocate(case.partition(":")[0], claims, capacity).values()) == expected


def test_a_size_that_was_measured_as_slow_is_not_tried_again():
    job = trained("a", demand=8, granted=4)
    job.scaling = ScalingModel(8, [timing(4, node=1, exchange=0.1), timing(8, node=1, exchange=2)])
    assert allocate("efficient", [job], 8) == {"a": 4}
