"""The exchange that ends an epoch, in which members agree whether to stop and check that their weights are equal."""

from virtualflow.core import codec
from virtualflow.core.errors import WEIGHTS_MISMATCH, FatalError
from virtualflow.core.task import Group, Summands, Task

STEPS_TO_A_VOTE = 100
"""In a loop of the script's own, an epoch may be a single step, and a vote reads the whole state."""


def is_due(task: Task) -> bool:
    """Whether members compare their states after the epoch that the script's own loop has just ended."""
    epoch, steps = task.epoch, task.progress.step
    if task.done or not epoch & (epoch - 1):  # That is 1, 2, 4 and so on, so that a mistake shows early.
        return True
    return not epoch % max(1, STEPS_TO_A_VOTE * epoch // max(steps, 1))


def vote_after_epoch(task: Task, group: Group, epoch: int, wants_to_stop: bool, zero: Summands) -> bool:
    """Returns whether any member wants to stop. Raises `FatalError` if their weights differ.

    `epoch` counts from 0. `zero` is the least that the back end can sum, since only the control words matter.
    """
    # The script's own code between steps is the one thing that can change a worker's weights behind the group's back.
    state = codec.checksum(list(task.variable_checksums().values()))[:6] if group.size > 1 else "0"
    words = group.sum(lambda node: zero, [int(wants_to_stop), int(state, 16)]).words
    if len({state for _, state in words}) > 1:
        raise weights_mismatch(f"after epoch {epoch + 1}", "A callback")
    return any(stop for stop, _ in words)


def weights_mismatch(when: str, code: str) -> FatalError:
    """Returns the error for members whose weights differ. `code` names the part of the script that may be at fault."""
    return FatalError(
        f"The workers' weights differ {when}. {code} that changes weights or the learning rate must do the same on "
        "every worker: keep it clear of vf.is_chief() and of the clock.",
        WEIGHTS_MISMATCH,
    )
