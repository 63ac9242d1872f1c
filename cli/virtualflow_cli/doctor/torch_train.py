"""The doctor's PyTorch script. Its arguments are a file for the result and, in a job, the job's folder.

The model has each kind of layer whose kernels could add in another order from run to run.
"""

import json
import sys
from pathlib import Path

import torch
from torch import nn

import virtualflow.torch as vf
from virtualflow_cli.doctor.shared_checks import wait_for_all_workers

EPOCHS = 3


def main() -> None:
    vf.init(seed=0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokens = torch.randint(50, (1280, 16))
    data = torch.utils.data.TensorDataset(tokens, tokens[:, 0] % 4)
    loader = vf.DataLoader(data, batch_size=64, shuffle=True, virtual_nodes=4)
    layers = [nn.Embedding(50, 64), nn.Unflatten(2, (8, 8)), nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32), nn.ReLU()]
    layers += [nn.MaxPool2d(2), nn.Flatten(), nn.Linear(288, 256), nn.ReLU(), nn.Dropout(0.1), nn.Linear(256, 4)]
    model = nn.Sequential(*layers).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    losses = [0.0] * EPOCHS

    def loss_of(batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(model(batch[0].to(device)), batch[1].to(device))

    for epoch in vf.epochs(EPOCHS, state=[model, optimizer, losses]):
        for batch in loader:
            optimizer.zero_grad()
            losses[epoch] += float(vf.backward(loss_of, batch)) / len(loader)
            optimizer.step()
            wait_for_all_workers()
    Path(sys.argv[1]).write_text(json.dumps({"digest": vf.digest(model), "losses": losses}))


if __name__ == "__main__":
    main()
