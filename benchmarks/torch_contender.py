"""Runs one worker of a PyTorch script under VirtualFlow, with the models and the optimizer of `torch_peer`."""

import argparse
import os
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

import virtualflow.torch as vf
from benchmarks.shapes import SHAPES
from benchmarks.torch_peer import layers_of, optimizer_of
from benchmarks.turns import Turns, log_step, take_slot
from virtualflow.backends.torch.loop import current
from virtualflow.core import runtime
from virtualflow.core.mapping.balancer import Balancer

TURNS_IN_EPOCH = 8


class Clock:
    """Logs the steps, or begins and ends the turns once all workers have joined."""

    def __init__(self, options: argparse.Namespace, slot: int) -> None:
        self._folder, self._steps = options.folder, SHAPES[options.workload].steps
        self._turns = None if options.log_steps else Turns(options.folder, slot, self._steps)
        self._has_begun = False

    def after_step(self) -> None:
        step, life = current.training().step + 1, runtime.current().worker.machine.life
        if not life.in_group:
            return  # It is catching up, with steps that the group made earlier.
        if not self._turns:
            log_step(self._folder, step)
        elif step % self._steps == 0 and len(life.membership.members) == int(os.environ["PROCESSES"]):
            if self._has_begun:
                self._turns.end()
            self._has_begun = True
            self._turns.begin()


def train(options: argparse.Namespace, after_step: object) -> None:
    shape = SHAPES[options.workload]
    model = nn.Sequential(*layers_of(options.workload))
    optimizer = optimizer_of(options.workload, model)
    data = TensorDataset(*(torch.cat([torch.from_numpy(array)] * TURNS_IN_EPOCH) for array in shape.data()))
    loader = vf.DataLoader(data, batch_size=shape.batch_size, shuffle=True, virtual_nodes=options.virtual_nodes)

    def loss_of(batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    for _ in vf.epochs(10**6, state=[model, optimizer]):
        for batch in loader:
            optimizer.zero_grad()
            vf.backward(loss_of, batch)
            optimizer.step()
            after_step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("workload")
    parser.add_argument("--virtual-nodes", type=int, required=True)
    parser.add_argument("--cores", type=int, default=1)
    parser.add_argument("--log-steps", action="store_true")
    options = parser.parse_args()
    clock = Clock(options, take_slot(options.folder, options.cores))
    Balancer.review = lambda self: False  # A worker that waits for its turn would look slow.
    vf.init()
    torch.set_num_threads(options.cores)
    train(options, lambda: clock.after_step())


if __name__ == "__main__":
    main()
