"""A script whose first loop ends with an error that it catches, and whose second stops early."""

import json
import time

import torch
import torch.nn.functional as F
from torch import nn
from tqdm import tqdm

import virtualflow.torch as vf
from testbed import faults


class Pruned(Exception):
    pass


def main():
    vf.init()
    faults.install()
    is_main = vf.is_chief()  # The worker that ends the job is not the chief here.
    data = torch.utils.data.TensorDataset(torch.randn(200, 4), torch.randn(200, 1))
    loader, model = vf.DataLoader(data, batch_size=8, shuffle=True, virtual_nodes=4), nn.Linear(4, 1)
    optimizer, step, means = torch.optim.Adam(model.parameters()), 0, []

    def loss_of(batch):
        return F.mse_loss(model(batch[0]), batch[1])

    def train_once():
        nonlocal step
        total = 0.0
        for index, batch in enumerate(tqdm(loader, disable=not vf.is_chief())):
            optimizer.zero_grad()
            total += index * vf.backward(loss_of, batch).item()
            optimizer.step()
            if (step := step + 1) == 30:
                raise Pruned(step)
            if step > 30 and (faults.CONTROL / "slow").exists() and not faults.is_following():
                time.sleep(30 / (400 - step))
        return total / len(loader)

    try:
        for _ in vf.epochs(3, state=[model, optimizer]):
            train_once()
    except Pruned as pruned:
        means += pruned.args
    for epoch in vf.epochs(99, state=[model, optimizer]):
        optimizer.param_groups[0]["lr"] *= 0.9
        means += [train_once(), vf.evaluate(lambda batch: {"loss": loss_of(batch)}, loader)["loss"]]
        if epoch == 13:
            break
    if is_main:
        (vf.output_dir() / "result.json").write_text(json.dumps([vf.digest(model), step, epoch, means]))


if __name__ == "__main__":
    main()
