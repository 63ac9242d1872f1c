"""A script of three calls, with chief-only code before, in, between and after them."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Protocol

from testbed.numpy_training.backend import numpy_backend
from testbed.numpy_training.tasks import STEPS_PER_EPOCH, Device, Fit, LinearModel, Score, sound
from virtualflow.core.codec import Tree
from virtualflow.core.executor import Executor
from virtualflow.core.group.solo_group import SoloGroup
from virtualflow.core.open_call import OpenCall
from virtualflow.core.task import Task

EPOCHS = 6, 2
LOG = "log.txt"
STEPS = sum(EPOCHS) * STEPS_PER_EPOCH


class Runner(Protocol):
    """An `ElasticWorker`, or `Alone`."""

    def run(self, task: Task) -> Tree: ...

    def open(self, task: Task) -> OpenCall: ...

    def is_chief(self) -> bool: ...


def train(
    runner: Runner,
    virtual_nodes: int,
    work: Callable[[], None],
    save: Callable[[str, Tree], None],
    device: Device = sound,
    output: Callable[[], Path] | None = None,
    owns_loop: bool = False,
) -> None:
    """`save` hears of the code between calls. With `output`, that and each epoch also write files, as scripts do.

    If the script `owns_loop`, it drives each call itself, so no iteration can be broken off.
    """
    model = LinearModel()

    def run(task: Fit | Score) -> Tree:
        if not owns_loop:
            return runner.run(task)
        with runner.open(task) as call:
            for group in call:
                task.loop_body(group)
        return call.result

    def write(name: str, text: str) -> None:
        (path := output() / name).parent.mkdir(exist_ok=True)
        with path.open("w") as file:
            work()  # A kill here leaves an empty file.
            file.write(text)

    def after_epoch(before: int, epoch: int) -> None:
        if output and runner.is_chief():
            epoch += before
            write(f"epochs/{epoch}-{model.digest[:8]}", model.digest)
            write("latest", model.digest)
            write(f"recent-{epoch}", model.digest)
            (output() / f"recent-{epoch - 2}").unlink(missing_ok=True)
            with (output() / LOG).open("a") as log:
                print(epoch, model.digest, file=log)

    def save_as_chief(name: str) -> None:
        work()
        if runner.is_chief():
            work()
            save(name, {"digest": model.digest, "uses": model.uses.tolist()})
            if output:
                write(name, model.digest)
        work()

    save_as_chief("initial")
    run(Fit(model, EPOCHS[0], 0.1, virtual_nodes, work, device, partial(after_epoch, 0)))
    save_as_chief("first fit")
    error = run(Score(model, virtual_nodes, work))
    model.weights *= 0.9  # The script's own change, which a newcomer has to arrive at too.
    run(Fit(model, EPOCHS[1], 0.05 / (1 + error), virtual_nodes, work, device, partial(after_epoch, EPOCHS[0])))
    save_as_chief("final")


class Alone:
    """Runs a script outside a job."""

    def __init__(self, virtual_nodes: int) -> None:
        group = SoloGroup(virtual_nodes, Executor(numpy_backend()))
        self.run, self.open = group.run, group.open

    def is_chief(self) -> bool:
        return True


def undisturbed(virtual_nodes: int) -> dict[str, Tree]:
    """What the script saves outside a job."""
    files: dict[str, Tree] = {}
    train(Alone(virtual_nodes), virtual_nodes, lambda: None, files.__setitem__)
    return files


def undisturbed_output(virtual_nodes: int) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        train(Alone(virtual_nodes), virtual_nodes, lambda: None, lambda *_: None, output=lambda: Path(folder))
        return files_in(Path(folder))


def files_in(folder: Path) -> dict[str, bytes]:
    return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


def without_repeats(files: dict[str, bytes]) -> dict[str, bytes]:
    """Chief-only code runs at least once, so the log may have a line again."""
    return files | {LOG: b"".join(dict.fromkeys(files.get(LOG, b"").splitlines(keepends=True)))}
