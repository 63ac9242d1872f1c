"""`vf.backward`."""

from collections.abc import Callable
from typing import Any

import torch

from virtualflow.backends.torch.data.batch import Batch
from virtualflow.backends.torch.loop import current
from virtualflow.backends.torch.rows.training import Outcome, whole_batch_sum
from virtualflow.backends.torch.step.dry_run import Notes, dry_run_of
from virtualflow.backends.torch.step.nodes import refusal
from virtualflow.backends.torch.step.step import Step
from virtualflow.core.task import Group


def backward(
    function: Callable[[Any], torch.Tensor], batch: Batch, scaler: torch.amp.GradScaler | None = None
) -> torch.Tensor:
    """Adds the whole batch's gradient to each `.grad`, and returns the whole batch's loss, on every worker.

    It takes the place of `function(batch).backward()`, or else of `scaler.scale(function(batch)).backward()`.
    `function` runs for each virtual node, on that node's rows, and may run more than once. So it must only compute the
    loss, and change nothing but the model's buffers. The result is detached, not scaled, and at least float32.
    """
    training = current.training()
    with training.shared_work:
        return _backward(training, function, batch, scaler)


def _backward(
    training: current.Training,
    function: Callable[[Any], torch.Tensor],
    batch: Batch,
    scaler: torch.amp.GradScaler | None,
) -> torch.Tensor:
    if not callable(function):
        raise refusal(f"vf.backward takes a function that computes the loss, not a {type(function).__name__}.")
    if not isinstance(batch, Batch):
        raise refusal(
            f"vf.backward takes a batch just as vf.DataLoader yields it, not a {type(batch).__name__}. "
            "Unpack and change it within the function. To move it in the loop, write batch.to(device)."
        )
    batch.check_for_training()
    group = current.group_for(batch.virtual_nodes)
    stream, tally = training.next_stream(), training.tally
    tally.begin(batch)

    def make_step(group: Group, notes: Notes) -> Step:
        return Step(function, batch, scaler, group, stream, training.model, notes)

    def add_up(step: Step, notes: Notes) -> Outcome:
        outcome = whole_batch_sum(step, notes, f"division {stream.path[-1]} of {step.name}")
        step.refuse_side_effects()
        return outcome

    with make_step(group, training.notes) as step:
        recording = training.recording
        record = recording and recording.follow(step, tally, dry_run_of(make_step, add_up, training.notes))
        total, factor = add_up(step, training.notes)
    loss = step.deposit(total, factor)
    tally.add(loss, {name: training.model.parameters[name] for name, _ in step.named_gradients(total)})
    if record:
        record(total, loss)
    training.report(batch.rows)
    return loss
