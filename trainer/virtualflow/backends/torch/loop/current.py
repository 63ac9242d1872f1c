"""What the running `vf.epochs` call offers to `vf.backward`."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType
from typing import TYPE_CHECKING, Any, Protocol

from virtualflow.core import runtime
from virtualflow.core.codec import Tree
from virtualflow.core.errors import FatalError
from virtualflow.core.group.solo_group import SoloGroup
from virtualflow.core.streams import Stream
from virtualflow.core.task import Group

if TYPE_CHECKING:
    from virtualflow.backends.torch.loop.recording import Recording
    from virtualflow.backends.torch.loop.tally import Tally
    from virtualflow.backends.torch.step.model import Model


class Training(Protocol):
    """A `vf.epochs` call, as the body of its loop sees it."""

    model: "Model"

    @property
    def notes(self) -> dict[str, Tree]:
        """Small plain values that are part of the training state."""

    @property
    def is_seeking(self) -> bool:
        """Whether the script is repeating code on its way to the group's position. All that it changes is undone."""

    @property
    def group(self) -> Group | None:
        """The group of the iteration under way, or None while this worker has none. See `group_for`."""

    @property
    def recording(self) -> "Recording | None":
        """What measures the steps for the job's record. There is none without a `group`."""

    @property
    def step(self) -> int:
        """How many iterations before this one have called `vf.backward`."""

    def expect_steps(self, most: int) -> None:
        """Notes for the job's status that the loop will end after so many steps at the latest."""

    def next_stream(self) -> Stream:
        """Returns the randomness of one `vf.backward`, which calls this once."""

    @property
    def tally(self) -> "Tally":
        """What this iteration's calls of `vf.backward` amount to."""

    def report(self, rows: int) -> None:
        """Notes the rows of a `vf.backward`'s batch, for the job's status."""

    @property
    def shared_work(self) -> AbstractContextManager[None]:
        """Surrounds work that the workers share, whose errors the loop must not survive."""

    def evaluation(self, evaluate: Callable[[Stream], dict[str, Any]]) -> dict[str, Any]:
        """Returns the result of a `vf.evaluate`, which is the group's if this worker is only repeating the code."""

    def next_batch(self, reader: Any, caller: FrameType) -> Any:
        """Returns the next batch of a `Pass`, or raises `StopIteration`."""

    def note_dropped(self, reader: Any) -> None:
        """Is told when the script lets go of a leading `Pass`, as it does at a `break`."""


running: Training | None = None
"""The `vf.epochs` call that the script is in, if any."""


def set_running(call: Training | None) -> None:
    global running
    running = call


def training() -> Training:
    """Returns the `vf.epochs` call that the script is in, or raises an error if there is none."""
    if running is None:
        raise FatalError(
            "vf.backward() was called outside vf.epochs(). Write the loop as "
            "`for epoch in vf.epochs(n, state=[model, optimizer]):`, so that a worker can join it."
        )
    return running


def group_for(virtual_nodes: int) -> Group:
    """Returns the group that shares a batch of so many virtual nodes now. Outside a job's loop, it is this worker."""
    return (running and running.group) or SoloGroup(virtual_nodes, runtime.current().executor)
