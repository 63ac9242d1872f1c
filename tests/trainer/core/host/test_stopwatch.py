from types import SimpleNamespace

import pytest

from virtualflow.core.host.stopwatch import Stopwatch
from virtualflow.core.mapping.balancer import WINDOW_STEPS, Balancer
from virtualflow.core.mapping.mapping import Mapping


def step(compute, exchange, reading):
    clock = SimpleNamespace(now=lambda: now)
    now = 0.0
    stopwatch = Stopwatch(clock)
    with stopwatch.timing("compute"):
        now += compute
    with stopwatch.timing("exchange"):
        now += exchange
    return stopwatch.keep_iteration(reading=reading)


@pytest.mark.parametrize(
    ("members", "counts"),
    [
        ([(0.5, 0, 0.5), (0.01, 0.49, 0.48)], [2, 2]),
        ([(0.5, 0, 0.5), (0.01, 0.49, 0.1)], [1, 3]),
        ([(0.5, 0, 0.05), (0.1, 0.4, 0.05)], [1, 3]),
    ],
    ids=["one reads while it waits", "one reads faster", "one computes faster"],
)
def test_nodes_move_to_a_worker_that_waits_only_if_it_could_also_read_their_rows(members, counts):
    balancers = [Balancer(Mapping.even(4, 2), rank, 1, True) for rank in range(2)]
    for _ in range(2):
        for balancer, times in list(zip(balancers, members, strict=True)) * WINDOW_STEPS:
            balancer.note(step(*times), "workload")
        posts = [balancer.posted for balancer in balancers]
        for balancer in balancers:
            balancer.hear(posts)
            balancer.review()

    assert [list(balancer.mapping.counts) for balancer in balancers] == [counts] * 2
