"""Runs a plain PyTorch loop, or one process of DistributedDataParallel on Gloo, with the workloads' shapes."""

import argparse
import contextlib
import itertools
import os
from pathlib import Path

import torch
from torch import distributed, nn

from benchmarks.shapes import SHAPES
from benchmarks.turns import Turns, log_step, take_slot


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


def optimizer_of(workload: str, model: nn.Module) -> torch.optim.Optimizer:
    sgd = workload.endswith("-sgd")
    return torch.optim.SGD(model.parameters()) if sgd else torch.optim.Adam(model.parameters(), fused=True)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("workload")
    parser.add_argument("--accumulate", type=int, default=1)
    parser.add_argument("--bucket-mb", type=int, default=25)
    parser.add_argument("--cores", type=int, default=1)
    parser.add_argument("--alone", action="store_true", help="a plain loop in one process")
    parser.add_argument("--log-steps", action="store_true", help="under torchrun: save and exit when told to stop")
    return parser.parse_args()


def main() -> None:
    options = parse()
    folder, shape, processes = options.folder, SHAPES[options.workload], 1 if options.alone else 2
    slot, life = take_slot(folder, options.cores), int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
    torch.set_num_threads(options.cores)
    model = nn.Sequential(*layers_of(options.workload))
    optimizer = optimizer_of(options.workload, model)
    state, step = {"model": model, "optimizer": optimizer}, 0
    if life:
        saved = torch.load(folder / "saved.pt")
        step = saved["step"]
        for name, part in state.items():
            part.load_state_dict(saved[name])
    if not options.alone:
        distributed.init_process_group("gloo", f"file://{folder}/store.{life}", rank=slot, world_size=2)
        model = nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=True, bucket_cap_mb=options.bucket_mb, broadcast_buffers=False
        )
    shares = [torch.from_numpy(array).split(shape.batch_size // processes)[slot::processes] for array in shape.data()]

    def train(x: torch.Tensor, y: torch.Tensor) -> None:
        optimizer.zero_grad()
        for index, (rows, labels) in enumerate(zip(*(t.chunk(options.accumulate) for t in (x, y)), strict=True), 1):
            with contextlib.nullcontext() if options.alone or index == options.accumulate else model.no_sync():
                (nn.functional.cross_entropy(model(rows), labels) / options.accumulate).backward()
        optimizer.step()

    if options.log_steps:
        for x, y in itertools.cycle(zip(*shares, strict=True)):
            train(x, y)
            log_step(folder, step := step + 1)
            if not slot and (folder / "stop").exists():
                torch.save(
                    {name: part.state_dict() for name, part in state.items()} | {"step": step}, folder / "saved.pt"
                )
                (folder / "stop").unlink()
                (folder / f"stopped.{life}").write_text(str(step))
                os._exit(1)  # This is how a script has torchrun start all its processes again.
    turns = Turns(folder, slot, shape.steps)
    while True:
        turns.begin()
        for x, y in zip(*shares, strict=True):
            train(x, y)
        turns.end()


if __name__ == "__main__":
    main()
