"""A script of three calls, with chief-only code before, between and after them."""

from collections.abc import Callable
from typing import Protocol

from testbed.numpy_training.framework import SerialRunner
from testbed.numpy_training.tasks import STEPS_PER_EPOCH, Device, Fit, LinearModel, Score, sound
from virtualflow.codec import Tree
from virtualflow.task import Task
from virtualflow.worker.solo_group import SoloGroup

EPOCHS = 6, 2
STEPS = sum(EPOCHS) * STEPS_PER_EPOCH


class Runner(Protocol):
    """An `ElasticWorker`, or `Alone`."""

    def run(self, task: Task) -> Tree: ...

    def is_chief(self) -> bool: ...


def train(
    runner: Runner,
    virtual_nodes: int,
    work: Callable[[], None],
    save: Callable[[str, Tree], None],
    device: Device = sound,
) -> None:
    """`save` stands for writing a file."""
    model = LinearModel()

    def save_as_chief(name: str) -> None:
        work()
        if runner.is_chief():
            work()
            save(name, {"digest": model.digest, "uses": model.uses.tolist()})
        work()

    save_as_chief("initial")
    runner.run(Fit(model, EPOCHS[0], 0.1, virtual_nodes, work, device))
    save_as_chief("first fit")
    error = runner.run(Score(model, virtual_nodes, work))
    model.weights *= 0.9  # The script's own change, which a newcomer has to arrive at too.
    runner.run(Fit(model, EPOCHS[1], 0.05 / (1 + error), virtual_nodes, work, device))
    save_as_chief("final")


class Alone:
    def __init__(self, virtual_nodes: int) -> None:
        self.run = SoloGroup(virtual_nodes, SerialRunner()).run

    def is_chief(self) -> bool:
        return True


def undisturbed(virtual_nodes: int) -> dict[str, Tree]:
    """What the script saves outside a job."""
    files: dict[str, Tree] = {}
    train(Alone(virtual_nodes), virtual_nodes, lambda: None, files.__setitem__)
    return files
