"""A script with two losses a step, batch norm and clipping. The worker in $WRONG computes wrongly from step 7 on."""

import os
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import virtualflow.torch as vf

vf.init(seed=0)
x, y = torch.randn(96, 6), torch.randint(3, (96,))
x[5] *= 30  # A replay should point to this example.
loader = vf.DataLoader(torch.utils.data.TensorDataset(x, y), batch_size=16, virtual_nodes=4)
model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3))
critic = nn.Sequential(nn.Linear(6, 1))
optimizers = [torch.optim.SGD(each.parameters(), 0.01, momentum=0.9) for each in (model, critic)]
is_wrong = os.environ.get("WRONG") == str(vf.worker_id())


def loss_of(batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def critics_loss(batch):
    return (critic(batch[0]) * (1.001 if is_wrong and step >= 6 else 1.0)).square().mean()


# Workers 0 and 1 start together, and so do 3 and 4, which replace them. Otherwise one might finish alone.
control = Path(os.environ["CONTROL"])
(control / f"ready.{vf.worker_id()}").touch()
while not (control / f"ready.{[1, 0, 2, 4, 3][vf.worker_id()]}").exists():
    time.sleep(0.05)

step = 0
for _ in vf.epochs(3, state=[model, critic, *optimizers]):
    for batch in loader:
        for function, module, optimizer in zip((loss_of, critics_loss), (model, critic), optimizers, strict=True):
            optimizer.zero_grad()
            loss = vf.backward(function, batch)
            norm = nn.utils.clip_grad_norm_(module.parameters(), 0.5)
            optimizer.step()
            print(step + 1, loss.item(), norm.item())
        step += 1
    vf.evaluate(lambda batch: {"loss": loss_of(batch)}, loader)
