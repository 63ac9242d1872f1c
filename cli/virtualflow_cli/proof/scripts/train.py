"""The script of the checks that run jobs. It reports its digest, and its first and last loss.

Its model has each kind of kernel that could add in another order from run to run: convolutions, batch norm, pooling,
an embedding and attention. It also has dropout, which draws from the GPU's generator.
"""

import argparse
import os
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import virtualflow.torch as vf
from virtualflow_cli.proof.scripts.models import Gpt, ResNet
from virtualflow_cli.proof.scripts.reporting import report

CLASSES, BATCH_SIZE, STEPS_PER_EPOCH = 8, 64, 10


class Both(nn.Module):
    """Classifies an image and a text together."""

    def __init__(self, width: int, length: int) -> None:
        super().__init__()
        self.vision, self.language = ResNet(width // 4, (1,), CLASSES), Gpt(width, 2, 1, 64, length)

    def forward(self, images: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        return self.vision(images) + self.language(tokens).mean(1)[:, :CLASSES]


def wait_until_allowed(gate: Path | None, step: int) -> None:
    while gate and int(gate.read_text()) < step:
        time.sleep(0.02)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("report")
    parser.add_argument("--device")
    parser.add_argument("--precision")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--gate", type=Path, help="a file that holds the last step that may be taken")
    parser.add_argument("--calls", default=os.devnull, help="a file that gets a byte for each run of a virtual node")
    return parser.parse_args()


def main() -> None:
    options = parse()
    vf.init(seed=0)
    if options.device == "cuda":
        # A shared cache would hide a compiler that chooses other kernels each time.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(vf.scratch_dir() / "inductor")
        os.environ["TRITON_CACHE_DIR"] = str(vf.scratch_dir() / "triton")
    width, pixels, length = (128, 64, 256) if options.device == "cuda" else (8, 8, 4)
    rows = BATCH_SIZE * STEPS_PER_EPOCH
    images, tokens = torch.randn(rows, 3, pixels, pixels), torch.randint(64, (rows, length))
    labels = torch.randint(CLASSES, (rows,))
    data = torch.utils.data.TensorDataset(images + labels.view(-1, 1, 1, 1) / 2, tokens, labels)
    loader = vf.DataLoader(data, batch_size=BATCH_SIZE, shuffle=True, virtual_nodes=4)
    model = Both(width, length).to(options.device)
    forward = torch.compile(model) if options.compile else model
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    calls = os.open(options.calls, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)

    def loss_of(batch: list[torch.Tensor]) -> torch.Tensor:
        os.write(calls, b".")
        images, tokens, labels = (each.to(options.device) for each in batch)
        with torch.autocast(options.device, torch.bfloat16, enabled=options.precision == "bfloat16"):
            return F.cross_entropy(forward(images, tokens), labels)

    losses: list[float] = []
    for _ in vf.epochs(options.steps // STEPS_PER_EPOCH, state=[model, optimizer, losses]):
        for batch in loader:
            wait_until_allowed(options.gate, len(losses) + 1)
            optimizer.zero_grad()
            losses.append(vf.backward(loss_of, batch).item())
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    means = [sum(epoch) / STEPS_PER_EPOCH for epoch in (losses[:STEPS_PER_EPOCH], losses[-STEPS_PER_EPOCH:])]
    report({"digest": vf.digest(model, optimizer), "losses": means})


if __name__ == "__main__":
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # A pool would start a process for each core.
    main()
