"""The script that wrote the checkpoint beside it, when it was sent SIGTERM in its second epoch. Never change it."""

import json
import os
import signal
import time
from pathlib import Path

import torch
from torch import nn

import virtualflow.torch as vf

vf.init(seed=0)
x = torch.arange(64.0).reshape(32, 2) % 7 / 4
loader = vf.DataLoader(torch.utils.data.TensorDataset(x, x.sum(1, keepdim=True)), batch_size=8, shuffle=True)
model = nn.Sequential(nn.Linear(2, 4), nn.LayerNorm(4), nn.Tanh(), nn.Dropout(0.1), nn.Linear(4, 1))
model[1].requires_grad_(False)
optimizer = torch.optim.Adam(model.parameters(), 0.05)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

losses = []
for _ in vf.epochs(3, state=[model, optimizer, scheduler]):
    for batch in loader:
        optimizer.zero_grad()
        loss = vf.backward(lambda rows: nn.functional.mse_loss(model(rows[0]), rows[1]), batch)
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
        print(f"step {len(losses)}")
        if len(losses) == 5 and "STOP" in os.environ:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(1)
        if "STOP" in os.environ:
            weights = {name: value.tolist() for name, value in model.state_dict().items()}
            Path(f"weights-{len(losses)}.json").write_text(json.dumps(weights))
Path("losses.json").write_text(json.dumps(losses))
