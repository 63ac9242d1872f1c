import math

import numpy as np

from virtualflow.core.audit.spikes import SpikeDetector


def spikes(losses, norms):
    detector = SpikeDetector()
    found = (detector.see(step, *values) for step, values in enumerate(zip(losses, norms, strict=True), 1))
    return [(spike.step, spike.of) for spike in found if spike]


def test_only_what_stands_out_from_a_noisy_descent_is_a_spike_and_its_wake_is_none():
    noise = np.random.default_rng(0).lognormal(0, 0.3, (2, 2000))
    losses, norms = np.exp(-np.arange(2000) / 700) * noise[0], noise[1]
    assert spikes(losses, norms) == []
    losses[499:503] *= 12
    norms[899] *= 30
    norms[1200] = math.inf
    losses[1499:] = math.nan
    assert spikes(losses, norms) == [(500, "loss"), (900, "gradient norm"), (1500, "loss")]
