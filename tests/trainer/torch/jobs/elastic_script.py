"""A script as users write one, with a little of all that must reach a newcomer. It notes each step's loss."""

import json
import random
import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import virtualflow.torch as vf
from testbed import faults

EPOCHS = 12

vf.init(seed=1)
faults.install()


class Noisy(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.x, self.y = torch.randn(rows, 1, 8, 8), torch.randint(10, (rows,))

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return self.x[index] * random.uniform(0.9, 1.1) + torch.randn(8) / 10 + np.random.rand() / 10, self.y[index]


# Sixteen batches of 64 and one of 3, which leaves a virtual node empty.
loader = vf.DataLoader(Noisy(1027), batch_size=64, shuffle=True, virtual_nodes=4, num_workers=1)
validation = vf.DataLoader(Noisy(70), batch_size=64, virtual_nodes=4)
layers = [nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Dropout(0.3)]
model = nn.Sequential(*layers, nn.Linear(144, 128), nn.ReLU(), nn.Linear(128, 10))
memory = torch.zeros(9 << 20)  # With 36 MB, the state counts as large.
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)


def loss_of(batch):
    return F.cross_entropy(model(batch[0]), batch[1])


step, best, losses = 0, float("inf"), []
for epoch in vf.epochs(EPOCHS, state=[model, optimizer, scheduler, memory]):
    model.train()
    for batch in loader:
        optimizer.zero_grad()
        loss = vf.backward(loss_of, batch)
        nn.utils.clip_grad_norm_(model.parameters(), 1 + step / 100)
        optimizer.step()
        scheduler.step()
        step += 1
        memory[step] = loss
        faults.note("step", [step, loss.item()])
        faults.reach("step")
        # The pauses grow towards the end, so that the job outlasts a test's faults on any machine.
        if (faults.CONTROL / "slow").exists() and not faults.is_following():
            time.sleep(50 / (EPOCHS * len(loader) + 1 - step))
    model.eval()
    losses.append(vf.evaluate(lambda batch: {"loss": loss_of(batch)}, validation)["loss"])
    best = min(best, losses[-1])
    if vf.is_chief():
        (vf.output_dir() / f"epoch-{epoch}.txt").write_text(repr(losses[-1]))

if vf.is_chief():
    torch.save(model.state_dict(), vf.output_dir() / "model.pt")
    result = {"digest": vf.digest(model, optimizer), "step": step, "best": best, "losses": losses}
    result["memory"] = memory[: step + 1].tolist()
    (vf.output_dir() / "result.json").write_text(json.dumps(result))
