"""Where the script's loop is, as a part of the training state."""

import copy
from dataclasses import dataclass, field

from virtualflow.core.codec import Tree


@dataclass
class Position:
    """The place at which the next iteration begins, and what has been counted up to it.

    An epoch's first iteration begins at its top. Then each batch of a pass begins one, and so does the pass's end.
    """

    epoch: int = 0
    passes: int = 0
    """How many passes the epoch has begun. It is 0 at the top."""
    batch: int = 0
    """How many batches the last of them has yielded."""
    is_exhausted: bool = False
    loader: dict[str, str] = field(default_factory=dict)
    """The fingerprint of that pass's loader, if the loop has made it."""
    top_trains: bool = True
    """Whether the last epoch took its steps outside any pass, as when each epoch is one step."""
    has_left: bool = False
    """Whether the script has left the loop early."""
    error: Tree = None
    """The description of the error with which it has."""

    step: int = 0
    examples: int = 0
    step_at_top: int = 0
    steps_per_epoch: int | None = None
    """Those of the last epoch, or else the length of the first pass."""
    non_finite_step: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)

    iterators: dict[str, int] = field(default_factory=dict)
    """How many iterators have begun to read in each role, among those whose batches begin no iteration."""
    statements: dict[str, str] = field(default_factory=dict)
    """For each line at which such an iterator has read a loader that the loop has made, that loader's label."""
    notes: dict[str, Tree] = field(default_factory=dict)

    def enter_epoch(self, epoch: int) -> None:
        if epoch:
            self.steps_per_epoch = self.step - self.step_at_top
            self.top_trains = self.steps_per_epoch > 0 and not self.passes
        self.epoch, self.step_at_top = epoch, self.step
        self.passes, self.batch, self.is_exhausted, self.loader = 0, 0, False, {}

    def enter_pass(self, loader: dict[str, str]) -> None:
        self.passes, self.batch, self.is_exhausted, self.loader = self.passes + 1, 0, False, loader

    def save(self) -> Tree:
        return copy.deepcopy(vars(self))

    def load(self, saved: Tree) -> None:
        for name, value in copy.deepcopy(saved).items():
            setattr(self, name, value)


class Trail:
    """What the script has seen between its passes, in this epoch and the last.

    A worker that is told of a later position runs the code before it again, with empty passes. With these values, that
    code computes what it did in the group, and takes the same branches.
    """

    def __init__(self) -> None:
        self._seen: dict[tuple[int, int, int], Tree] = {}
        """A key is an epoch, a count of passes and an index: 0 for the script's variables, and n for evaluation n."""

    def get(self, key: tuple[int, int, int]) -> Tree:
        return self._seen.get(key)

    def note(self, key: tuple[int, int, int], value: Tree) -> None:
        self._seen[key] = value

    def forget_before(self, epoch: int) -> None:
        self._seen = {key: value for key, value in self._seen.items() if key[0] >= epoch}

    def save(self) -> Tree:
        return dict(self._seen)

    def load(self, saved: Tree) -> None:
        self._seen = dict(saved)
