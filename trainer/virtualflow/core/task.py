"""The seam between the elastic loop and what it runs.

Each `vf` call is a `Task`. The loop knows no framework: it keeps every member's task in the same state, and calls
`advance` until the task is done. One `advance` is a tick: a training step, a validation batch, or the like.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from virtualflow.core.codec import Tree
from virtualflow_api.messages import Progress

MAX_WORD = 2**24 - 1
"""Words travel as float32."""

MAX_WATCHED = 32

Summands = list[Any]
"""A virtual node's vectors, in the framework's own type."""

Buckets = Sequence[Sequence[int]]
"""Places among a virtual node's vectors, in the groups and the order in which it makes them. The last are left out."""


class Interrupted(BaseException):
    """The group broke up. Not an `Exception`, so that users' handlers let it through to the loop."""


class Part(Protocol):
    """A named piece of a task's state. One that saves `Frozen` arrays also has them in `frozen`, by name."""

    def save(self) -> Tree:
        """Returns a copy that later ticks do not change. Other threads send it and write it to disk."""

    def load(self, saved: Tree) -> None: ...


@dataclass(frozen=True)
class Total:
    sums: Summands
    """Added over all virtual nodes in the tree's order: the same bits on every member, whatever the mapping."""
    words: list[list[int]]
    """Each member's `words`, by rank."""


@dataclass(frozen=True)
class Overlap:
    """What may go on at the same time as a sum's transfers."""

    buckets: Buckets = ()
    """These vectors may leave while the virtual node still runs."""
    meanwhile: Callable[[Mapping[int, Any]], None] | None = None
    """Gets the totals that have arrived, by their place, if the rest is long in coming. The sum may yet fail."""


NO_OVERLAP = Overlap()


class Group(Protocol):
    """The workers that train together, as one of them sees it. `sum` and `gather` may raise `Interrupted`."""

    @property
    def size(self) -> int: ...

    @property
    def rank(self) -> int: ...

    @property
    def chief_rank(self) -> int: ...

    @property
    def nodes(self) -> range:
        """This worker's virtual nodes."""

    def sum(
        self, compute: Callable[[int], Summands], words: Sequence[int] = (), overlap: Overlap = NO_OVERLAP
    ) -> Total:
        """Calls `compute(node)` for this worker's nodes, perhaps on several threads, and adds up all nodes' results.

        Every node returns the same shapes; an empty one returns zeros. `words` are a few integers up to `MAX_WORD`,
        as many on each member, that ride along at no cost: a vote to stop, or a checksum of the data. They are read
        once the nodes have run.
        """

    def gather(self, compute: Callable[[int], Tree]) -> list[Tree]:
        """Like `sum`, but returns every virtual node's own result, in the order of the nodes."""


class GroupWrapper:
    """A base for what passes a group's exchanges on, and looks at some."""

    def __init__(self, group: Group) -> None:
        self.size, self.rank, self.chief_rank = group.size, group.rank, group.chief_rank
        self.nodes = group.nodes
        self.inner = group

    def gather(self, compute: Callable[[int], Tree]) -> list[Tree]:
        return self.inner.gather(compute)


class Task(Protocol):
    """One `vf` call. The loop calls `prepare`, then `begin`, then `advance` until `done`, then `finish`.

    At any time between ticks, from before `begin` on, it may load another worker's state into `parts`. For a call
    that the job has already finished, it calls nothing, but loads the final state into `parts` if that is still kept.
    """

    @property
    def fingerprint(self) -> Mapping[str, str]:
        """What must be equal on all workers, under names fit for an error: call, model, optimizer, data size."""

    @property
    def parts(self) -> Mapping[str, Part]:
        """All the state that a tick reads or changes, including the position."""

    @property
    def script_parts(self) -> Collection[str]:
        """The names of those parts that are the script's own objects, which no later call need bring up to date."""

    @property
    def trained_model(self) -> object | None:
        """The model that the call changes, if any. Its final state is kept until a later call has changed it again."""

    def prepare(self, ahead: Callable[[], Tree]) -> None:
        """Traces, and runs a trial step that changes nothing, while the others train on.

        `ahead()` returns a recent `bookmark` of the group, or None, so that slow input can be wound forward now. A
        standby calls it again before it returns to the group.
        """

    def rehearse(self) -> None:
        """Runs one virtual node to its end, changing nothing, so that a standby can time itself."""

    def checksum(self) -> int | None:
        """Tells whether members' states differ after a tick. With None, they copy the chief's without comparing.

        It travels as two words, so it may have 47 bits.
        """

    def observe(self) -> dict[str, str | None]:
        """For `virtualflow check`: a hash of each piece of state, by a name fit for a person."""

    def begin(self, group: Group) -> None:
        """Called once on each worker, when it has the group's state. It makes no exchange."""

    def advance(self, group: Group) -> None:
        """Runs one tick: at least one exchange, and no change to `parts` until the last has returned.

        If `Interrupted` passes through, the tick is run again in another group, or skipped by loading newer state.
        """

    def multi_step(self) -> int:
        """After an `advance` in a group of one, it may run more ticks at once, short of the last. Returns how many."""

    @property
    def done(self) -> bool:
        """A function of `parts` alone."""

    @property
    def data_position(self) -> Tree:
        """The position, as a small value. Read after each tick."""

    @property
    def progress(self) -> Progress:
        """Read after each tick. Steps count from the start of this call, and only training steps count."""

    def stop_for(self, error: Exception) -> bool:
        """Takes an error from `advance` or `finish`, and returns whether one of the script's callbacks raised it.

        If so, the task is `done`, and `finish` returns a result from which other workers can raise the same error.
        """

    def finish(self, group: Group) -> Tree:
        """Returns the call's result, the same on every member. It may change `parts`, but makes no exchange.

        `progress` is read once more afterwards, for its digest.
        """


class StepFacts(NamedTuple):
    """What a job records of each training step. The checksums are the same whatever the mapping."""

    step: int
    loss: float
    gradient_norm: float
    data: int
    """A checksum of the batch, or 0 if that is not known."""
    result: int
    """A checksum of the summed gradients."""
    variables: Sequence[int]
    """16 bits for each of the task's `watched` variables, before the step."""


class Training(Task, Protocol):
    """What a task with a `subject` has besides, for changed scripts, audits and replays."""

    @property
    def trains_next(self) -> bool:
        """Whether the next tick is a training step."""

    @property
    def needs_checkpoint(self) -> bool:
        """Read after each tick: whether the next may destroy something that earlier checkpoints depend on."""

    def take_up(self, saved_fingerprint: Mapping[str, str]) -> list[str]:
        """Follows a load of state that another version of the script saved, and that has overwritten its settings.

        Puts those that the script has changed back into effect, and returns their names.
        """

    @property
    def watched(self) -> Sequence[str]:
        """The names of up to `MAX_WATCHED` variables."""

    def state_checksum(self) -> str:
        """Of the weights and the optimizer's state."""

    def variable_checksums(self) -> dict[str, str]:
        """Of the same, by name."""

    def refuse_other_data(self, words: list[list[int]]) -> None:
        """Raises an error if a step's words show that members' data differ, so that no audit blames their devices."""

    def run_sample(self) -> tuple[str, list[Summands]]:
        """Runs one virtual node on a sample of the data, changing nothing. Returns its checksum, and the results."""

    def take_facts(self) -> list[StepFacts]:
        """Of the steps since it was last asked. They count from the start of this call."""

    def dissect(self, group: Group, save_in: Path | None) -> dict[str, Any]:
        """In place of `advance`, for a group of one: the fields of a `Dissection` of the step, but for `call`."""
