"""Times the steps of one model. Its arguments are a file to report to, the model, the size, the kernels and each V.

With deterministic kernels, VirtualFlow and a plain loop take turns. With any kernels, only the plain loop runs. The
images lie on the device and a batch names them, so that no input pipeline hides what a step costs.
"""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

import virtualflow.torch as vf
from virtualflow_cli.proof.scripts.models import Gpt, ResNet
from virtualflow_cli.proof.scripts.reporting import report

WARM_STEPS = 3
TURNS, TIMED_STEPS = 3, 6


@dataclass
class Workload:
    """A model with its data, which holds the batches of one turn."""

    description: str
    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    data: torch.Tensor
    loss_of: Callable[[torch.Tensor], torch.Tensor]

    @property
    def batch_size(self) -> int:
        return len(self.data) // (WARM_STEPS + TIMED_STEPS)


def resnet(size: str, device: str) -> Workload:
    # With fewer than 16 rows in a node, batch norm would see the whole batch, which the plain loop's does not.
    batch_size, pixels = {"large": (256, 224), "small": (128, 224), "cpu": (128, 8)}[size]
    model = (ResNet(4, (1, 1)) if size == "cpu" else ResNet()).to(device, memory_format=torch.channels_last)
    images = torch.randn(batch_size, pixels, pixels, 3, device=device)

    def loss_of(numbers: torch.Tensor) -> torch.Tensor:
        numbers = numbers.to(device, non_blocking=True)
        with torch.autocast(device, torch.bfloat16, enabled=size != "cpu"):
            return F.cross_entropy(model(images[numbers].permute(0, 3, 1, 2)), numbers)

    data = torch.randint(batch_size, ((WARM_STEPS + TIMED_STEPS) * batch_size,))
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    return Workload(f"batches of {batch_size} images of {pixels} pixels", model, optimizer, data, loss_of)


def gpt(size: str, device: str) -> Workload:
    batch_size, length = {"large": (16, 1024), "small": (8, 512), "cpu": (8, 16)}[size]
    model = (Gpt(32, 2, 2, 256, length) if size == "cpu" else Gpt()).to(device)

    def loss_of(tokens: torch.Tensor) -> torch.Tensor:
        tokens = tokens.to(device, non_blocking=True)
        with torch.autocast(device, torch.bfloat16, enabled=size != "cpu"):
            return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    data = torch.randint(model.embedding.num_embeddings, ((WARM_STEPS + TIMED_STEPS) * batch_size, length + 1))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    return Workload(f"batches of {batch_size} texts of {length} tokens", model, optimizer, data, loss_of)


class Meter:
    """Times the steps of one turn once the first are over, and finds the most memory that tensors took in any."""

    def __init__(self, is_gpu: bool) -> None:
        self._is_gpu, self._steps = is_gpu, 0
        self._times: list[float] = []
        if is_gpu:
            torch.cuda.reset_peak_memory_stats()

    def after_step(self) -> None:
        self._steps += 1
        if self._steps in (WARM_STEPS, WARM_STEPS + TIMED_STEPS):
            if self._is_gpu:
                torch.cuda.synchronize()
            self._times.append(time.perf_counter())

    def figures(self) -> dict[str, float]:
        peak = torch.cuda.max_memory_allocated() if self._is_gpu else 0
        return {"seconds": (self._times[1] - self._times[0]) / TIMED_STEPS, "bytes": peak}


def plain_turn(work: Workload, nodes: int, meter: Meter) -> dict[str, float]:
    for batch in torch.utils.data.DataLoader(work.data, batch_size=work.batch_size):
        work.optimizer.zero_grad()
        for part in batch.chunk(nodes):
            (work.loss_of(part) / nodes).backward()
        work.optimizer.step()
        meter.after_step()
    return meter.figures()


def our_turn(work: Workload, nodes: int, meter: Meter) -> dict[str, float]:
    loader = vf.DataLoader(work.data, batch_size=work.batch_size, virtual_nodes=nodes)
    for _ in vf.epochs(1, state=[work.model, work.optimizer]):
        for batch in loader:
            work.optimizer.zero_grad()
            vf.backward(work.loss_of, batch)
            work.optimizer.step()
            meter.after_step()
    return meter.figures()


def main() -> None:
    name, size, kernels, *counts = sys.argv[2:]
    contenders = {kernels: plain_turn}
    if kernels == "deterministic":
        vf.init()
        contenders["ours"] = our_turn
    else:
        torch.set_num_threads(1)
        torch.backends.cudnn.benchmark = True
    work = {"resnet": resnet, "gpt": gpt}[name](size, "cpu" if size == "cpu" else "cuda")
    millions = sum(parameter.numel() for parameter in work.model.parameters()) / 1e6
    precision = "float32" if size == "cpu" else "bfloat16"
    report({"workload": f"{millions:.3g} million parameters, {work.description}, {precision}"})
    for nodes in map(int, counts):
        turns = [
            {contender: turn(work, nodes, Meter(size != "cpu")) for contender, turn in contenders.items()}
            for _ in range(TURNS)
        ]
        for contender in contenders:
            seconds, peak = ([turn[contender][figure] for turn in turns] for figure in ("seconds", "bytes"))
            report({f"{contender} {nodes}": {"seconds": sorted(seconds)[TURNS // 2], "bytes": max(peak)}})


if __name__ == "__main__":
    main()
