"""A worker by itself."""

from types import SimpleNamespace

import pytest

from virtualflow.core.group.solo_group import SoloGroup


class Gpu:
    """An executor whose sum takes 3 units of time on the device. They pass only when the host waits."""

    has_gpus = True

    def __init__(self):
        self.time = self.queued = self.waits = 0

    def sums(self, *arguments, **options):
        self.queued += 3
        return [[]]

    def finish(self):
        self.waits += 1
        self.drain()

    def drain(self):
        self.time, self.queued = self.time + self.queued, 0


def test_a_job_seldom_waits_for_its_gpu_and_still_knows_its_time_of_computing():
    gpu = Gpu()
    group = SoloGroup(2, gpu, SimpleNamespace(now=lambda: gpu.time))
    for _ in range(250):
        group.stopwatch.start_iteration()
        group.sum(list)
        gpu.queued += 1  # The update.
        gpu.drain()
        assert tuple(group.stopwatch.keep_iteration()) == pytest.approx((3, 0, 4))
    assert gpu.waits == 15 + 2


def test_a_plain_script_never_waits_for_its_gpu():
    SoloGroup(2, gpu := Gpu()).sum(list)
    assert gpu.queued and not gpu.waits
