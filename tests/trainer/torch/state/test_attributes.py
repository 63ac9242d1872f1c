"""What the loop changes in a module, a dataset or a sampler reaches a newcomer, or is refused by name."""

import collections
import dataclasses
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import virtualflow.torch as vf
from tests.trainer.torch.loop.one_process import Worker, X, Y
from virtualflow.core.errors import FatalError

THIRD_EPOCH = 0, 9


@dataclasses.dataclass
class Scale:
    factor: float = 1.0
    function: object = torch.tanh


class Model(nn.Linear):
    def __init__(self):
        super().__init__(3, 1)
        self.prior = torch.distributions.Independent(torch.distributions.Normal(torch.zeros(1), 1.0), 1)
        self.config, self.options, self.array = Scale(), types.SimpleNamespace(factor=1.0), np.ones(1)
        self.recent, self.pair = collections.deque([1.0], 2), ([1.0],)
        self.noise, self.activations = torch.distributions.Normal(0.0, 1.0), [torch.tanh]

    def cool(self):
        self.config.factor *= 0.9

    def forward(self, x):
        factor = self.config.factor * self.options.factor * float(self.array[0]) * self.recent[-1] * self.pair[0][0]
        return self.activations[0](super().forward(x)) * factor * self.noise.scale + self.prior.mean


class Data:
    def __init__(self):
        self.transform, self.gains, self.cache = Scale(), torch.ones(len(X)), {}
        self.layers, self.offsets, self.shifts = [nn.Sequential(nn.LeakyReLU(0.5))], np.zeros(3_000_000), [0] * 70_000

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        x = self.cache.setdefault(index, X[index]) * self.transform.factor * self.gains[index]
        return self.layers[0](x) + float(self.offsets[-1]), Y[index] + self.shifts[-1]


class Curriculum(torch.utils.data.Sampler):
    def __init__(self):
        self.stride, self.rounds = 1, 0

    def __iter__(self):
        self.rounds += 1
        return iter([(index * self.stride + self.rounds) % len(X) for index in range(len(X))])


def weighted():
    return torch.utils.data.WeightedRandomSampler(torch.ones(len(X)), len(X))


def changes_the_model(model, loader):
    model.cool()
    model.options.factor *= 0.9
    model.array *= 0.9
    model.recent.append(model.recent[-1] * 0.9)
    model.pair[0][0] *= 0.9


def changes_the_dataset(model, loader):
    loader.dataset.transform.factor *= 0.9
    loader.dataset.gains[:5] *= 0.9


def changes_large_data(model, loader):
    loader.dataset.offsets[-1] += 1
    loader.dataset.shifts[-1] += 1


def changes_objects_of_a_library(model, loader):
    model.prior.base_dist.loc = model.prior.base_dist.loc + 1
    loader.dataset.layers[0][0].negative_slope *= 0.5


def changes_the_weights(model, loader):
    loader.sampler.weights[:7] *= 0.3


def changes_the_curriculum(model, loader):
    loader.sampler.stride += loader.sampler.rounds > 0


def replaces_the_noise(model, loader):
    model.noise = torch.distributions.Normal(0.0, 0.5)


def replaces_the_activations(model, loader):
    model.activations = [torch.sin]


def adds_a_transform(model, loader):
    loader.dataset.layers[0].append(nn.Tanh())


def hooks_a_gradient(model, loader):
    model.bias.register_hook(torch.neg)


def script_with(change, make_sampler=weighted):
    def script():
        model, loader = Model(), vf.DataLoader(Data(), batch_size=7, sampler=make_sampler())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in vf.epochs(3, [model, optimizer]):
            for batch in loader:
                optimizer.zero_grad()
                vf.backward(lambda batch: F.mse_loss(model(batch[0]), batch[1]), batch)
                optimizer.step()
            change(model, loader)
        return vf.digest(model)

    return script


@pytest.mark.parametrize(
    ("change", "make_sampler"),
    [
        (changes_the_model, weighted),
        (changes_the_dataset, weighted),
        (changes_large_data, weighted),
        (changes_objects_of_a_library, weighted),
        (changes_the_weights, weighted),
        (changes_the_curriculum, Curriculum),
    ],
)
def test_a_change_at_the_end_of_an_epoch_reaches_a_newcomer(change, make_sampler):
    script, runs = script_with(change, make_sampler), []
    for _ in range(2):  # A loader is known by the lines that make it, so both runs start on one line.
        runs.append(Worker(*runs, moves_at=(0, 0), target=THIRD_EPOCH)(script))
    job, newcomer = runs
    assert job.returned != Worker()(script_with(lambda model, loader: None, make_sampler)).returned
    assert newcomer.returned == job.returned
    assert not any(key == "cache" for _, key in job.states[THIRD_EPOCH]["attributes"]["values"])


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (replaces_the_noise, "model.noise"),
        (replaces_the_activations, "model.activations"),
        (adds_a_transform, "loader.dataset.layers"),
        (hooks_a_gradient, "the hooks of model.bias"),
    ],
)
def test_a_newcomer_that_lacks_a_value_which_cannot_be_saved_names_it(change, name):
    job = Worker()(script := script_with(change))
    with pytest.raises(FatalError, match=f"The loop has changed {name}, which cannot be given"):
        Worker(job, (0, 0), THIRD_EPOCH)(script)
