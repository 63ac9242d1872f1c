"""A script that owns its training loop, as a PyTorch script does. It shows how a back end uses `OpenCall`."""

from collections.abc import Callable
from functools import partial

import numpy as np

from testbed.numpy_training.script import Runner
from testbed.numpy_training.tasks import Arrays, Device, LinearModel, Y, node_inputs, residual_gradient, sound
from virtualflow.core import codec
from virtualflow.core.audit.data_checksum import ChecksummingGroup
from virtualflow.core.audit.inspection import WHOLE_BATCH, Inspector
from virtualflow.core.task import Group, StepRecord, Summands, Task
from virtualflow_api.messages import Progress

STEPS = 20
STEPS_PER_EPOCH = 4


class Loop(Task):
    """All that a back end must tell the core about a loop of the script's own."""

    def __init__(self, model: LinearModel) -> None:
        self.step = np.zeros((), np.int64)
        self.records: list[StepRecord] = []
        self.trained_model = self._model = model
        self.fingerprint = {"call": "loop"}
        self.parts = {"model": model, "position": Arrays(step=self.step)}

    @property
    def done(self) -> bool:
        return self.step >= STEPS

    @property
    def epoch(self) -> int:
        return int(self.step) // STEPS_PER_EPOCH

    @property
    def progress(self) -> Progress:
        return Progress(step=int(self.step), total_steps=STEPS, digest=self._model.digest if self.done else None)

    def checksum(self) -> int:
        return int(self._model.digest[:11], 16)

    def take_step_records(self) -> list[StepRecord]:
        taken, self.records = self.records, []
        return taken


def train(
    runner: Runner,
    virtual_nodes: int,
    work: Callable[[int, int], None],
    log: Callable[[int, LinearModel], None],
    device: Device = sound,
) -> str:
    """Returns the digest. `work` hears of each virtual node's step and sum, and `log` of the end of each step.

    The body changes the state before its first sum and between its two sums, so running it again would give other bits.
    It also changes the sums in place.
    """
    model = LinearModel()

    def loss_and_gradient(group: ChecksummingGroup, step: int, half: int, node: int) -> Summands:
        work(step, half)
        rows, x = node_inputs(2 * step + half, node, virtual_nodes)
        group.note_rows(node, [x])
        loss = np.square(x @ model.weights - Y[rows]).sum()
        return [np.append(loss, device(residual_gradient(model, rows, x)))]

    with runner.open(loop := Loop(model)) as call:
        for members in call:
            loop.step += 1
            model.weights *= np.float32(0.99)
            for half in range(2):
                group = ChecksummingGroup(members)
                compute = partial(loss_and_gradient, group, step := int(loop.step), half)
                if inspector := getattr(runner, "inspector", None):
                    rows = np.concatenate([node_inputs(2 * step + half, n, virtual_nodes)[0] for n in group.nodes])
                    inspector.note_batch(len(rows), rows)
                    [total] = _inspected_sum(inspector, group, compute, half)
                else:
                    [total] = group.sum(compute).sums
                loss, gradient = float(total[0]), total[1:]
                norm, result = float(np.linalg.norm(gradient)), int(codec.checksum(total)[:8], 16)
                gradient /= np.float32(max(1, norm))
                model.momentum[...] = np.float32(0.5) * model.momentum + gradient
                model.weights -= np.float32(0.1) * model.momentum
            loop.records.append(StepRecord(step, loss, norm, group.checksum, result, []))
            log(step, model)
    return model.digest


def _inspected_sum(inspector: Inspector, group: Group, compute: Callable[[int], Summands], half: int) -> Summands:
    def noted(node: int, sums: Summands) -> Summands:
        inspector.note_gradients(node, half, float(sums[0][0]), [("weights", sums[0][1:])])
        return sums

    return noted(WHOLE_BATCH, group.sum(lambda node: noted(node, compute(node))).sums)
