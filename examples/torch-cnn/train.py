"""Trains a small CNN on Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research, 2017; MIT licence), in PyTorch.

Run it as a job with job.yaml, or alone with `python train.py`. Both give the same weights.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import virtualflow.torch as vf

DEBIAN_DATA = Path("/usr/share/datasets/fashion-mnist")  # Debian's package dataset-fashion-mnist puts it here.
BATCH_SIZE = 256
VIRTUAL_NODES = 8


class FashionMnist(torch.utils.data.Dataset):
    """Reads one part of the data set. With `augment`, each image is shifted and flipped at random."""

    def __init__(self, folder, part, examples, augment):
        def read(name, header_bytes):
            data = gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes())
            return np.frombuffer(data, np.uint8, offset=header_bytes)

        self.images = torch.tensor(read("images-idx3", 16).reshape(-1, 1, 28, 28)[:examples])
        self.labels = torch.tensor(read("labels-idx1", 8)[:examples], dtype=torch.long)
        self.augment = augment

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = self.images[index] / 255
        if self.augment:  # The loader seeds these draws for each example, so they are the same on any worker.
            top, left = torch.randint(5, (2,)).tolist()
            image = F.pad(image, (2, 2, 2, 2))[:, top : top + 28, left : left + 28]
            image = image.flip(2) if torch.rand(()) < 0.5 else image
        return image, self.labels[index]


def build_model():
    layers = []
    for inputs, outputs in ((1, 16), (16, 32)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.MaxPool2d(2)]
        layers += [nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 49, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--examples", type=int, help="use only this many training and test examples")
    parser.add_argument("--data", type=Path, default=DEBIAN_DATA, help="the folder with the data set's four .gz files")
    args = parser.parse_args()
    if not args.data.is_dir():
        parser.error(f"There is no folder {args.data}. Install Debian's package dataset-fashion-mnist, or give --data.")

    vf.init(seed=0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    training_data = FashionMnist(args.data, "train", args.examples, augment=True)
    test_data = FashionMnist(args.data, "t10k", args.examples, augment=False)
    loader = vf.DataLoader(training_data, batch_size=BATCH_SIZE, shuffle=True, virtual_nodes=VIRTUAL_NODES)
    test_loader = vf.DataLoader(test_data, batch_size=BATCH_SIZE, virtual_nodes=VIRTUAL_NODES)
    model = build_model().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(loader))

    def loss_of(batch):
        images, labels = (tensor.to(device) for tensor in batch)
        return F.cross_entropy(model(images), labels)

    def metrics_of(batch):
        images, labels = (tensor.to(device) for tensor in batch)
        return {"accuracy": (model(images).argmax(1) == labels).float().mean()}

    for epoch in vf.epochs(args.epochs, state=[model, optimizer, scheduler]):
        model.train()
        for batch in loader:
            optimizer.zero_grad()
            vf.backward(loss_of, batch)
            optimizer.step()
            scheduler.step()
        model.eval()
        logs = vf.evaluate(metrics_of, test_loader)
        print(f"epoch {epoch + 1}: test accuracy {logs['accuracy']:.4f}")

    print(f"digest: {vf.digest(model)}")
    if vf.is_chief():
        torch.save(model.state_dict(), vf.output_dir() / "model.pt")


if __name__ == "__main__":
    main()
