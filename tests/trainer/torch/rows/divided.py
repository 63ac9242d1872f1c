"""Trains in float64 with `vf.backward` and with plain PyTorch, and says how the batch was divided."""

import torch
from torch.utils.data import TensorDataset

from tests.trainer.torch.step.scripts import assert_like_plain, ordinary
from virtualflow.backends.torch.loop import current
from virtualflow.backends.torch.rows import training
from virtualflow.backends.torch.rows.division import from_text

STEPS, WIDTH, CLASSES = 5, 4, 3


def sequences(rows=23):
    """Returns features, a label for each step, and a class. The first rows have all labels, and some later none."""
    random = torch.Generator().manual_seed(2)
    x = torch.randn(rows, STEPS, WIDTH, generator=random, dtype=torch.float64)
    lengths = torch.randint(1, STEPS, (rows, 1), generator=random)
    lengths[:4], lengths[4:6], lengths[10:13] = STEPS, 0, 0
    labels = torch.randint(CLASSES, (rows, STEPS), generator=random).masked_fill(torch.arange(STEPS) >= lengths, -100)
    return TensorDataset(x, labels, torch.randint(CLASSES, (rows,), generator=random))


def noting_divisions(divisions, model, loss_of, rate=0.1):
    """Returns the state and the step of the usual loop, which adds each step's division to the list."""
    state, step = ordinary(model, loss_of, torch.optim.SGD(model.parameters(), rate))
    training.known.clear()  # As in a new process.

    def noting(backward, batch):
        loss = step(backward, batch)
        if current.running:
            divisions.extend(
                from_text(text) for key, text in current.running.notes.items() if key.startswith("division")
            )
        return loss

    return state, noting


def divisions_of(make, function, data=None, batch_size=10, tolerance=1e-9, **options):
    """Checks `function(model, *batch)` against a plain loop, and on several workers. Returns each step's division."""
    divisions = []

    def script():
        divisions.clear()
        model = make().double()
        return noting_divisions(divisions, model, lambda batch: function(model, *batch))

    runs = []

    def keeping():
        runs.append(list(divisions))
        return script()

    assert_like_plain(keeping, data or sequences(), batch_size, tolerance, **options)
    return runs[1]
