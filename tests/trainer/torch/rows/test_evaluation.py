"""The means of several batches add up to the mean over all their rows or tokens."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import virtualflow.torch as vf
from tests.trainer.torch.rows.divided import sequences
from virtualflow.core.errors import FatalError

WEIGHTS = torch.tensor([0.5, 1.0, 3.0, 0.0], dtype=torch.float64)


def means(batch):
    x, y, z = batch
    is_right, is_known = x.argmax(2) == y, y >= 0
    tokens = F.cross_entropy(x.flatten(0, 1), y.flatten())
    of_class = F.one_hot(z, 3)
    return {
        "rows": x.square().mean(),
        "vector": x.mean((0, 1)),
        "rows in Python": (x[:, 0].argmax(1) == z).sum().item() / len(z),
        "tokens": tokens,
        "bits": tokens.item() / math.log(2),
        "float": float(tokens),
        "two heads": tokens + 0.5 * F.cross_entropy(2 * x.transpose(1, 2), y),
        "different counts": 1 - (tokens + x.mean()) / 2,
        "weighted": torch.nn.CrossEntropyLoss(WEIGHTS)(x.transpose(1, 2), y),
        "summed": F.cross_entropy(x.transpose(1, 2), y, reduction="sum") / is_known.sum(),
        "selected": 100 * is_right[is_known].double().mean(),
        "selected error": F.mse_loss(x[..., 0][is_known], y[is_known].double()),
        "clamped": is_right.sum().double() / is_known.sum().clamp(min=1e-12),
        "counted in Python": 100.0 * is_right.sum().item() / max(is_known.sum().item(), 1e-12),
        "by class": (x[:, 0, :3] * of_class).sum(0) / of_class.sum(0),
    }


def test_each_mean_is_weighted_by_what_it_was_divided_by():
    data = sequences()  # The third batch has no token.
    logs = vf.evaluate(means, vf.DataLoader(data, batch_size=2, virtual_nodes=2))
    for name, expected in means(data.tensors).items():
        np.testing.assert_allclose(logs[name], expected, rtol=1e-6, err_msg=name)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda x: (x > 1).sum().item(), "a sum"),
        (lambda x: x.square().mean().sqrt(), "none"),
        (lambda x: x.square().mean().item() ** 0.5, "none"),
        (lambda x: x.max(), "none"),
    ],
)
def test_what_is_no_mean_is_refused(result, message):
    with pytest.raises(FatalError, match=f"'result' is {message}"):
        vf.evaluate(lambda batch: {"result": result(batch[0])}, vf.DataLoader(sequences(), batch_size=4))
