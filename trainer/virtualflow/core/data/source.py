"""What a task needs from its data: batches, each virtual node's rows of them, and a position that can be saved.

A batch is found by two numbers. `pass_index` counts how often the data has been started before, and `index` counts the
batches before it in that pass. A pass is usually an epoch, but an epoch with a fixed number of steps may be shorter.
"""

from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np

from virtualflow.core.codec import Tree
from virtualflow.core.data.leaves import Leaves, checksum, cut, rows_of
from virtualflow.core.mapping.mapping import node_examples

Moment = Literal["iteration", "copy", "end"]
"""When a position is saved: at any iteration, which must be cheap; with the training state; or as a call ends."""


@dataclass(frozen=True)
class Batch:
    """One global batch. The rows of a virtual node may be read only when they are asked for."""

    rows: int
    node: Callable[[int], Leaves]
    """Returns the rows of the virtual node with this index."""
    checksum: Callable[[], int]
    """Returns a number that is equal on all workers whose data agree."""
    indexes: np.ndarray | None = None
    """The index of each row in the data, if the data has indexes."""
    reading_seconds: Callable[[], float] = lambda: 0.0
    """Returns how long the source's threads have worked on the rows of the nodes that were asked for."""

    @classmethod
    def whole(cls, leaves: Leaves, virtual_nodes: int) -> "Batch":
        """Returns a batch whose rows have all been read already."""
        rows = rows_of(leaves)
        return cls(rows, lambda node: cut(leaves, node_examples(rows, virtual_nodes, node)), lambda: checksum(leaves))


class SourceState(Protocol):
    """What a source remembers of the batches before the present one, and how that reaches another worker.

    A saved position is a dict, and its keys are part of the checkpoint format:

    - `obstacle` names what cannot be saved, or is None. Whatever the other keys do not reach must be replayed.
    - `turn` is a pass index. The position takes a source to the start of that pass.
    - `index` takes it on to that batch of the pass. `start` may then hold the position of the pass's start.
    - `order` sorts the positions of several sources into the order in which to restore them.
    """

    needs_first_pass: bool
    """Whether a position can be restored only after the first pass has been read, as is the case with a cache."""
    shared: Set[int]
    """The ids of the objects that hold this state. If two sources have one in common, reading one changes the other."""
    expect_passes: Callable[[int], None]
    """Takes the number of passes that training will make, and raises `FatalError` if they would be wrongly alike."""

    def save_position(self, moment: Moment) -> Tree: ...

    def go_to(self, position: Tree) -> bool:
        """Restores a saved position. Returns False, and changes nothing, if the position does not fit the data."""


class Source(Protocol):
    """Data that gives the same batches on every worker."""

    layout: Any
    """The back end's description of a batch's nesting, types and shapes. The core only passes it on."""
    batches: int | None
    """The number of batches in one pass, if that is known and finite."""
    endless: bool
    batch_size: int
    size: str
    """The amount of data in words, for the fingerprint."""
    checksums: dict[str, str]
    """Checksums of the values for the fingerprint, by what they cover. It is empty if the job does not compare them."""
    state: SourceState | None
    """It is None if a batch depends only on its pass and its index."""

    def sample(self, rows: int) -> Leaves:
        """Returns at most that many rows, the same on every worker, for checks and warm-up steps."""

    def read(self, pass_index: int, index: int, nodes: range) -> Batch:
        """Returns a batch, and starts to read the next. The rows of `nodes` are read ahead, and others on demand."""

    def ends_after(self, index: int) -> bool:
        """Returns whether the batch just read is the last of its pass.

        It waits until reading ahead is done, so that the script's callbacks never overlap its code that reads data.
        """

    def close(self) -> None: ...
