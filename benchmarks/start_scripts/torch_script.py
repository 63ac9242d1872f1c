"""The same CNN in PyTorch. With `compiled` it uses `torch.compile`."""

import sys
import time
from pathlib import Path

import torch
from torch import nn

import virtualflow.torch as vf
from benchmarks.turns import log_step

vf.init()
data = torch.utils.data.TensorDataset(torch.randn(2048, 1, 28, 28), torch.randint(10, (2048,)))
loader = vf.DataLoader(data, batch_size=64, virtual_nodes=2)
model = nn.Sequential(
    nn.Conv2d(1, 8, 3, 2), nn.ReLU(), nn.Conv2d(8, 16, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(576, 10)
)
optimizer = torch.optim.Adam(model.parameters())
forward = torch.compile(model) if "compiled" in sys.argv else model

for _ in vf.epochs(10**6, state=[model, optimizer]):
    for batch in loader:
        optimizer.zero_grad()
        vf.backward(lambda rows: nn.functional.cross_entropy(forward(rows[0]), rows[1]), batch)
        optimizer.step()
        log_step(Path(), int(optimizer.state[model[0].bias]["step"]))
        time.sleep(0.05)
