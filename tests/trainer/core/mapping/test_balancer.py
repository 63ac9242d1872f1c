import random

import pytest

from virtualflow.core.mapping.balancer import Balancer, StepTimes, first_mapping
from virtualflow.core.mapping.mapping import Mapping


class Group:
    """Members whose virtual nodes take `seconds`, give or take the noise."""

    def __init__(self, seconds, nodes=24, noise=0.05, exchange=0.01, seed=0):
        self.seconds, self.noise, self.exchange, self.chance = seconds, noise, exchange, random.Random(seed)
        self.members = [Balancer(Mapping.even(nodes, len(seconds)), rank, 1, True) for rank in range(len(seconds))]
        self.moves = 0

    @property
    def counts(self):
        return self.members[0].mapping.counts

    def step(self):
        """Returns how long it took."""
        own = [
            n * s * self.chance.lognormvariate(0, self.noise) for n, s in zip(self.counts, self.seconds, strict=True)
        ]
        step, posts = max(own) + self.exchange, [member.posted for member in self.members]
        for member, compute in zip(self.members, own, strict=True):
            member.hear(posts)
            member.note(StepTimes(compute, step - compute, step), "model")
        moved = {(member.review(), member.mapping, *member.too_slow) for member in self.members}
        assert len(moved) == 1, "the members disagree"
        self.moves += moved.pop()[0]
        return step

    def run(self, steps):
        for _ in range(steps):
            self.step()
        return self

    def reaches_promptly(self, condition):
        steps = seconds = 0
        while not condition():
            steps, seconds = steps + 1, seconds + self.step()
            if steps > 20 and seconds > 10:
                return False
        return True


@pytest.mark.parametrize("node", [0.002, 0.05, 2])
@pytest.mark.parametrize("phase", range(0, 12, 2))
def test_a_worker_that_turns_slow_is_relieved_and_gets_its_share_back(node, phase):
    group = Group([node] * 3, exchange=node / 5).run(30 + phase)
    group.seconds[1] *= 3
    assert group.reaches_promptly(lambda: group.counts[1] <= 4)
    group.seconds[1] /= 3
    assert group.reaches_promptly(lambda: group.counts[1] >= 7)
    assert not group.members[0].too_slow


@pytest.mark.parametrize("noise", [0.05, 0.2, 0.5])
def test_noise_seldom_moves_the_mapping_and_sends_nobody_out(noise):
    group = Group([0.03] * 4, nodes=32, noise=noise)
    for _ in range(1000):
        group.step()
        assert not group.members[0].too_slow
    assert group.moves <= (4 if noise == 0.5 else 0)


def test_one_stall_moves_nothing():
    group = Group([0.05] * 2).run(13)
    group.seconds[0] = 9
    group.step()
    group.seconds[0] = 0.05
    assert group.run(30).moves == 0


@pytest.mark.parametrize("nodes", [4, 24])
@pytest.mark.parametrize("phase", range(6))
def test_workers_that_only_slow_the_job_are_named_together(nodes, phase):
    group = Group([1, 1, 1, 1], nodes=nodes).run(12 + phase)
    group.seconds[2:] = 30, 20
    assert group.reaches_promptly(lambda: group.members[0].too_slow == {2, 3})


def test_equal_workers_all_stay_although_the_exchange_takes_most_of_the_step():
    assert not Group([0.001] * 4, exchange=1).run(100).members[0].too_slow


def test_steps_of_different_models_are_not_compared():
    member = Balancer(Mapping.even(8, 2), 0, 1, True)
    for workload in "aaaaab":
        member.note(StepTimes(1, 0, 1), workload)
    assert not member.posted.low


def test_noisy_workers_of_uneven_speed_settle_on_the_best_mapping():
    group = Group([0.008, 0.02, 0.02], nodes=32, noise=0.15, exchange=0.002).run(300)
    assert group.counts == (18, 7, 7)


def test_a_new_group_starts_from_its_members_last_speeds():
    group = Group([0.05, 0.15, 0.05]).run(40)
    fast, slow, _ = (member.latest[1] for member in group.members)
    assert first_mapping([fast, slow], 24, True).counts == (18, 6)
    assert first_mapping([None, fast, slow], 28, True).counts == (12, 12, 4)
    assert (
        first_mapping([fast, fast, None], 24, True)
        == first_mapping([slow, None, None], 24, True)
        == Mapping.even(24, 3)
    )
