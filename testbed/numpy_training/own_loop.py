"""A script that owns its training loop, as a PyTorch script does. It shows how a back end uses `OpenCall`."""

from collections.abc import Callable
from functools import partial

import numpy as np

from testbed.numpy_training.script import Runner
from testbed.numpy_training.tasks import Arrays, LinearModel, node_inputs, residual_gradient
from virtualflow.core.task import Summands, Task
from virtualflow_api.messages import Progress

STEPS = 20


class Loop(Task):
    """All that a back end must tell the core about a loop of the script's own."""

    def __init__(self, model: LinearModel) -> None:
        self.step = np.zeros((), np.int64)
        self.trained_model = self._model = model
        self.fingerprint = {"call": "loop"}
        self.parts = {"model": model, "position": Arrays(step=self.step)}

    @property
    def done(self) -> bool:
        return self.step >= STEPS

    @property
    def progress(self) -> Progress:
        return Progress(step=int(self.step), total_steps=STEPS, digest=self._model.digest if self.done else None)


def train(runner: Runner, virtual_nodes: int, work: Callable[[int, int], None], log: Callable[[int, str], None]) -> str:
    """Returns the digest. `work` hears of each virtual node's step and sum, and `log` of the end of each step.

    The body changes the state before its first sum and between its two sums, so running it again would give other bits.
    """
    model = LinearModel()

    def gradient(step: int, half: int, node: int) -> Summands:
        work(step, half)
        return [residual_gradient(model, *node_inputs(2 * step + half, node, virtual_nodes))]

    with runner.open(loop := Loop(model)) as call:
        for group in call:
            loop.step += 1
            model.weights *= np.float32(0.99)
            for half in range(2):
                [total] = group.sum(partial(gradient, int(loop.step), half)).sums
                model.momentum[...] = np.float32(0.5) * model.momentum + total
                model.weights -= np.float32(0.1) * model.momentum
            log(int(loop.step), model.digest)
    return model.digest
