"""`vf.backward`."""

from collections.abc import Callable
from typing import Any

import torch

from virtualflow.backends.torch.data.batch import Batch
from virtualflow.backends.torch.loop import current
from virtualflow.backends.torch.step.nodes import refusal
from virtualflow.backends.torch.step.step import Step
from virtualflow.core.task import Summands


def backward(
    function: Callable[[Any], torch.Tensor], batch: Batch, scaler: torch.amp.GradScaler | None = None
) -> torch.Tensor:
    """Adds the whole batch's gradient to each `.grad`, and returns the whole batch's loss, on every worker.

    It takes the place of `function(batch).backward()`, or else of `scaler.scale(function(batch)).backward()`.
    `function` runs for each virtual node, on that node's rows, and may run more than once. So it must only compute the
    loss, and change nothing but the model's buffers. The result is detached, not scaled, and at least float32.
    """
    if not callable(function):
        raise refusal(f"vf.backward takes a function that computes the loss, not a {type(function).__name__}.")
    if not isinstance(batch, Batch):
        raise refusal(
            f"vf.backward takes a batch just as vf.DataLoader yields it, not a {type(batch).__name__}. "
            "Unpack and change it within the function."
        )
    batch.check_for_training()
    training, group = current.training(), current.group_for(batch.virtual_nodes)
    stream = training.next_stream()
    with Step(function, batch, scaler, group, stream, training.parameters, training.modules, training.notes) as step:
        record = training.recording and training.recording.follow(step)

        def compute(node: int) -> Summands:
            if not (rows := batch.rows_of(node)):
                return step.nothing()
            part = batch.part(node)
            with step.node(node):
                return step.contribution(function(part), rows / batch.rows)

        total = step.sum(compute)
        step.refuse_side_effects()
    loss = step.deposit(total)
    if record:
        record(total, loss)
    training.report(loss, batch.rows)
    return loss
