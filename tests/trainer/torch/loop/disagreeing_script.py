"""A script in which only the chief leaves a loop, or only one worker catches an error. Its argument says which."""

import contextlib
import sys

import torch
import torch.nn.functional as F
from torch import nn

import virtualflow.torch as vf

vf.init()
data = torch.utils.data.TensorDataset(torch.randn(80, 4), torch.randn(80, 1))
loader, model = vf.DataLoader(data, batch_size=8, virtual_nodes=2), nn.Linear(4, 1)


def loss_of(batch):
    return F.mse_loss(model(batch[0]), batch[1])


def is_time_up(index):
    return index == 4 and vf.is_chief()


if sys.argv[1] == "pass":
    for _ in vf.epochs(2, model):
        for index, batch in enumerate(loader):
            vf.backward(loss_of, batch)
            if is_time_up(index):
                break
elif sys.argv[1] == "error":
    for _ in vf.epochs(2, model):
        for index, batch in enumerate(loader):
            with contextlib.suppress(Exception):
                vf.backward(lambda rows, index=index: loss_of(rows) * {0: 1}[index == 4 and vf.worker_id()], batch)
else:
    for epoch in vf.epochs(9, model):
        vf.backward(loss_of, next(iter(loader)))
        if is_time_up(epoch + 1):  # After four epochs, all workers compare their weights, which are still equal.
            break
