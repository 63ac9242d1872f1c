"""`vf.backward`."""

from collections.abc import Callable
from typing import Any

import torch

from virtualflow.backends.torch.data.batch import Batch
from virtualflow.backends.torch.loop import current
from virtualflow.backends.torch.step.contributions import Sum
from virtualflow.backends.torch.step.dry_run import Notes, dry_run_of
from virtualflow.backends.torch.step.nodes import refusal
from virtualflow.backends.torch.step.step import Step
from virtualflow.core.task import Group, Summands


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

    def make_step(group: Group, notes: Notes) -> Step:
        return Step(function, batch, scaler, group, stream, training.parameters, training.modules, notes)

    def add_up(step: Step, notes: Notes) -> Sum:
        def compute(node: int) -> Summands:
            if not (rows := batch.rows_of(node)):
                return step.nothing()
            part = batch.part(node)
            with step.node(node):
                return step.contribution(function(part), rows / batch.rows)

        total = step.sum(compute)
        step.refuse_side_effects()
        return total

    with make_step(group, training.notes) as step:
        recording = training.recording
        record = recording and recording.follow(step, dry_run_of(make_step, add_up, training.notes))
        total = add_up(step, training.notes)
    loss = step.deposit(total)
    if record:
        record(total, loss)
    training.report(loss, batch.rows)
    return loss
