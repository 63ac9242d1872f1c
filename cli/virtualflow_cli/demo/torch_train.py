"""The demo's PyTorch script: a CNN with batch norm and dropout, on the UCI handwritten digits (see README.md)."""

import os
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

import virtualflow.torch as vf

EPOCHS, BATCH_SIZE, TRAINING_ROWS = 30, 128, 1536

vf.init(seed=0)
rows = torch.tensor(np.loadtxt(Path(__file__).with_name("digits.csv.gz"), delimiter=",", dtype="float32"))
x, y = rows[:, :64].reshape(-1, 1, 8, 8) / 16, rows[:, 64].long()


class Device(nn.Module):
    """With --flip-bits, it stands for a chip of the first worker that flips one bit of each value from some step on."""

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if vf.worker_id() or steps_taken() + 1 < float(os.environ.get("FAULTY_FROM_STEP", "inf")):
            return inputs
        flipped = (inputs.detach().view(torch.int32) ^ (1 << 18)).view(torch.float32)
        return inputs + (flipped - inputs).detach()


layers = [nn.Conv2d(1, 16, 3), nn.ReLU(), nn.BatchNorm2d(16), nn.Flatten(), Device(), nn.Dropout(0.3)]
model = nn.Sequential(*layers, nn.Linear(576, 10))
optimizer = torch.optim.Adam(model.parameters())
data = torch.utils.data.TensorDataset(x[:TRAINING_ROWS], y[:TRAINING_ROWS])
loader = vf.DataLoader(data, batch_size=BATCH_SIZE, shuffle=True)


def steps_taken() -> int:
    return int(next((state["step"] for state in optimizer.state.values()), 0))


def loss_of(batch: list[torch.Tensor]) -> torch.Tensor:
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


for _ in vf.epochs(EPOCHS, state=[model, optimizer]):
    for batch in loader:
        optimizer.zero_grad()
        vf.backward(loss_of, batch)
        optimizer.step()
        # This model trains faster than a worker starts, so the steps are slowed down while the given file exists.
        if Path(sys.argv[1]).exists():
            time.sleep(40 / (EPOCHS * len(loader) + 1 - steps_taken()))

if vf.is_chief():
    guesses = model.eval()(x[TRAINING_ROWS:]).argmax(1)
    (vf.output_dir() / "accuracy.txt").write_text(f"{(guesses == y[TRAINING_ROWS:]).float().mean():.1%}")
