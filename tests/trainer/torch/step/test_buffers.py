"""Buffers that the forward pass changes."""

import copy

import pytest
import torch
from torch import nn

from tests.trainer.torch.step.scripts import (
    assert_like_plain,
    assert_same_on_any_worker,
    examples,
    mlp,
    ordinary,
    train,
)
from virtualflow.backends.torch.step.buffers import Buffers
from virtualflow.core.errors import FatalError


class Counting(nn.Module):
    """Keeps an average of a weight and counts its calls, in each of the ways in which scripts write a buffer."""

    def __init__(self, size):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(size))
        for name in ("in_place", "replaced", "through_data"):
            self.register_buffer(name, torch.ones(size))
        self.register_buffer("mask", torch.full((size,), -torch.inf))
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("float_calls", torch.tensor(0.0))

    def forward(self, x):
        self.in_place.lerp_(self.weight.detach(), 0.1)
        self.replaced = 0.9 * self.replaced + 0.1 * self.weight.detach()
        self.through_data.data.mul_(0.9)
        self.calls += 1
        self.float_calls += 1
        return x * self.weight[:8] * (self.in_place + self.replaced + self.through_data)[:8] / self.calls


@pytest.mark.parametrize("size", [8, 20_000])
def test_changes_that_ignore_the_rows_happen_once(size):
    (_, values, _), _ = assert_like_plain(lambda: ordinary(mlp(Counting(size))))
    assert values["0.2.calls"] == values["0.2.float_calls"] == 3


@pytest.mark.parametrize("normalize", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norm_makes_one_iteration_in_a_step(normalize):
    assert_like_plain(lambda: ordinary(mlp(normalize(nn.Linear(8, 8)))))


def test_batch_norm_takes_the_mean_of_the_nodes_statistics_by_their_rows():
    data, norm = examples(66), nn.BatchNorm1d(6)

    def script():
        return ordinary(nn.Sequential(copy.deepcopy(norm), nn.Linear(6, 3)))

    (_, values, _), _ = assert_same_on_any_worker(script, data, batch_size=66)
    parts = data.tensors[0].split([17, 17, 16, 16])
    torch.testing.assert_close(values["0.0.running_mean"], 0.1 * data.tensors[0].mean(0))
    torch.testing.assert_close(values["0.0.running_var"], 0.9 + 0.1 * sum(len(x) * x.var(0) for x in parts) / 66)
    assert values["0.0.num_batches_tracked"] == 1


@pytest.mark.parametrize("writers", [{2}, {0, 2}])
def test_a_nodes_write_through_data_is_seen_whatever_ran_before_it(writers):
    model = mlp()
    model.register_buffer("large", torch.zeros(20_000))
    buffers = Buffers({"": model}, travelling=())
    for nodes in (range(4), range(2, 4), range(1, 3)):
        for node in nodes:
            if node in writers:
                model.large.data.add_(1)
            buffers.take(0.25, is_first=not node)
            assert list(buffers.changed) == [node in writers]
            assert not model.large.any()


def test_a_buffer_that_grows_is_refused():
    class Growing(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("history", torch.zeros(1))

        def forward(self, x):
            self.history = torch.cat([self.history, torch.ones(1)])
            return x

    with pytest.raises(FatalError, match=r"2\.history another shape"):
        train(lambda: ordinary(mlp(Growing())))
