"""Runs one process of torch's DistributedDataParallel on Gloo, with models of the same shapes as the workloads'."""

import argparse
import contextlib
from pathlib import Path

import torch
from torch import distributed, nn

from benchmarks.shapes import SHAPES
from benchmarks.turns import Turns, take_slot


class Apply(nn.Module):
    """Wraps a function as a module."""

    def __init__(self, function: object) -> None:
        super().__init__()
        self.forward = function


def layers_of(workload: str) -> list[nn.Module]:
    if workload == "cnn":
        layers: list[nn.Module] = [Apply(lambda x: x.permute(0, 3, 1, 2))]
        for before, after in ((1, 32), (32, 64)):
            layers += [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)]
        return [*layers, nn.Flatten(), nn.Linear(3136, 128), nn.ReLU(), nn.Dropout(0.3), nn.Linear(128, 10)]
    if depth := {"transformer": 2, "deep-transformer": 8}.get(workload):
        blocks = [nn.TransformerEncoderLayer(128, 4, 512, dropout=0, batch_first=True) for _ in range(depth)]
        for block in blocks:
            block.self_attn.dropout = 0.1
        return [nn.Embedding(2000, 128), *blocks, Apply(lambda x: x.mean(1)), nn.Linear(128, 10)]
    if workload.startswith("embedding"):
        table = nn.Embedding(500_000, 64, sparse=workload.endswith("-sgd"))  # Its Adam takes no sparse gradients.
        return [table, nn.Flatten(), nn.Linear(1024, 128), nn.ReLU(), nn.Linear(128, 10)]
    width, depth = {"mlp-3m": (576, 9), "mlp-5m": (2048, 2), "mlp-50m": (4096, 4)}[workload]
    hidden = [part for index in range(depth) for part in (nn.Linear(width if index else 512, width), nn.ReLU())]
    return [*hidden, nn.Linear(width, 10)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("workload")
    parser.add_argument("--accumulate", type=int, default=1)
    parser.add_argument("--bucket-mb", type=int, default=25)
    options = parser.parse_args()
    slot, shape = take_slot(options.folder, cores_each=1), SHAPES[options.workload]
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{options.folder}/store", rank=slot, world_size=2)
    model = nn.Sequential(*layers_of(options.workload))
    model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, bucket_cap_mb=options.bucket_mb)
    sgd = options.workload.endswith("-sgd")
    optimizer = torch.optim.SGD(model.parameters()) if sgd else torch.optim.Adam(model.parameters(), fused=True)
    shares = [torch.from_numpy(array).split(shape.batch_size // 2)[slot::2] for array in shape.data()]
    turns = Turns(options.folder, slot, shape.steps)
    while True:
        turns.begin()
        for x, y in zip(*shares, strict=True):
            optimizer.zero_grad()
            for index, (rows, labels) in enumerate(zip(*(t.chunk(options.accumulate) for t in (x, y)), strict=True), 1):
                with contextlib.nullcontext() if index == options.accumulate else model.no_sync():
                    (nn.functional.cross_entropy(model(rows), labels) / options.accumulate).backward()
            optimizer.step()
        turns.end()


if __name__ == "__main__":
    main()
