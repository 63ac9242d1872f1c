"""The seam between the elastic loop and what it runs.

Each `vf` call is a `Task`, which proceeds in iterations: a training step, a validation batch, or the like. The loop
knows no framework. Between iterations it keeps every member's task in the same state, and within one the task adds up
the results of all virtual nodes through a `Group`.
"""

# ruff: noqa: B027 (The empty methods are defaults.)

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from virtualflow.core import codec
from virtualflow.core.codec import Tree
from virtualflow.core.errors import FatalError
from virtualflow_api.messages import Progress

MAX_WORD = 2**24 - 1
"""The largest integer that can be sent as a word, since words travel as float32."""

MAX_WATCHED = 32
"""A step's record has the checksums of this many variables at most."""

Summands = list[Any]
"""What one virtual node contributes to a sum: a list of vectors, in the framework's own type."""

Buckets = Sequence[Sequence[int]]
"""Places among a virtual node's vectors, in the groups and the order in which it makes them. The last are left out."""


class Interrupted(BaseException):
    """The group broke up. This is not an `Exception`, so that users' handlers let it through to the loop."""


class Part(Protocol):
    """A named piece of a task's state. One that saves `Frozen` arrays also has them in `frozen`, by name."""

    def save(self) -> Tree:
        """Returns a copy that later iterations do not change. Other threads send it and write it to disk."""

    def load(self, saved: Tree) -> None: ...


@dataclass(frozen=True)
class Total:
    """The result of a `Group.sum`."""

    sums: Summands
    """These are added over all virtual nodes in the tree's order, so their bits do not depend on the mapping."""
    words: list[list[int]]
    """The `words` that each member sent, in the order of the ranks."""


@dataclass(frozen=True)
class Overlap:
    """What may go on at the same time as a sum's transfers."""

    buckets: Buckets = ()
    """These vectors may leave while the virtual node still runs."""
    in_place: bool = False
    """Whether the nodes give their vectors away, so that the worker may add into them with `+=` and save memory."""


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
    """A base class for groups that pass their exchanges on to another group, and look at the results."""

    def __init__(self, group: Group) -> None:
        self.inner = group

    # These follow the inner group, which a redo replaces in the middle of an iteration.

    @property
    def size(self) -> int:
        return self.inner.size

    @property
    def rank(self) -> int:
        return self.inner.rank

    @property
    def chief_rank(self) -> int:
        return self.inner.chief_rank

    @property
    def nodes(self) -> range:
        return self.inner.nodes

    def gather(self, compute: Callable[[int], Tree]) -> list[Tree]:
        return self.inner.gather(compute)


class StepRecord(NamedTuple):
    """What a job records of each training step. The checksums are the same whatever the mapping."""

    step: int
    loss: float
    gradient_norm: float
    data: int
    """A checksum of the batch, or 0 if that is not known."""
    result: int
    """A checksum of the summed gradients."""
    variables: Sequence[int]
    """A checksum of 16 bits for each of the task's `watched` variables, taken before the step."""


class Task(ABC):
    """One `vf` call. A back end must set `fingerprint` and `parts`, and define `done` and `progress`.

    The loop calls `prepare` and then `begin`, has iterations run until the task is `done`, and calls `finish`. At any
    time between iterations, from before `begin` on, it may load another worker's state into `parts`. For a call that
    the job has already finished, it calls nothing, but loads the final state into `parts` if that is still kept.

    The iterations are run by `advance`, or else by the body of the script's own loop: see `OpenCall`.
    """

    fingerprint: Mapping[str, str]
    """What must be equal on all workers, under names that are fit for an error message."""
    parts: Mapping[str, Part]
    """All the state that an iteration reads or changes, including the position."""
    script_parts: Collection[str] = ()
    """The names of those parts that are the script's own objects, which no later call need bring up to date."""
    trained_model: object | None = None
    """The model that the call changes, if any. Its final state is kept until a later call has changed it again."""
    reading_seconds = 0.0
    """How long the last step's rows took to read in the background, if that was for this worker's nodes alone."""
    needs_checkpoint = False
    """This is read after each iteration, and says that the next may destroy what earlier checkpoints depend on."""

    @property
    @abstractmethod
    def done(self) -> bool:
        """Whether no iteration is left. It must follow from `parts` alone."""

    @property
    @abstractmethod
    def progress(self) -> Progress:
        """How far the call is, which is read after each iteration. Only this call's training steps count."""

    @property
    def epoch(self) -> int:
        """How many epochs are over. In a loop of the script's own, members compare their states between epochs."""
        return 0

    # Running the call.

    def prepare(self, ahead: Callable[[], Tree]) -> None:
        """Does slow work that changes no state, such as tracing, while the others train on.

        `ahead()` returns a recent `data_position` of the group, or None, so that slow input can be wound forward now. A
        standby calls this again before it returns to the group.
        """

    @property
    def data_position(self) -> Tree:
        """Where the task is in its data, as a small value. It is read after each iteration."""
        return None

    def begin(self, group: Group) -> None:
        """Is called once on each worker, when that has the group's state. It must make no exchange."""

    def advance(self, group: Group) -> None:
        """Runs one iteration. It must make at least one exchange, and change no part until the last has returned.

        If `Interrupted` passes through, the iteration is run again in another group, or skipped by loading newer state.
        """
        raise NotImplementedError(f"{type(self).__name__} can only be run by a loop of its caller's")

    def multi_step(self) -> int:
        """May run further iterations at once in a group of one, short of the last. Returns how many it has run."""
        return 0

    def stop_for(self, error: Exception) -> bool:
        """Returns whether an error from an iteration or from `finish` is one that the script may catch and survive.

        If so, the task must now be `done`, and `finish` must return a result from which other workers raise that error.
        """
        return False

    def finish(self, group: Group) -> Tree:
        """Returns the call's result, the same on every member. It may change `parts`, but must make no exchange.

        `progress` is read once more afterwards, for its digest.
        """
        return None

    # Workers that differ in speed or in numerics.

    def dry_run(self) -> None:
        """Runs one virtual node to its end, changing nothing, so that a standby can time itself."""

    def checksum(self) -> int | None:
        """Returns up to 47 bits by which members tell whether their states differ after an iteration.

        With None, members of different numerics copy the chief's state after every iteration, without comparing.
        """
        return None

    # Resuming after the script has changed.

    @property
    def settings(self) -> Mapping[str, str]:
        """The `fingerprint` without those entries that change only how results are rounded."""
        return self.fingerprint

    def take_up(self, saved_fingerprint: Mapping[str, str]) -> list[str]:
        """Is called after loading state that another version of the script saved, which overwrote its settings.

        It puts the settings that the script has changed back into effect, and returns their names.
        """
        return []

    # Audits, step records, `virtualflow replay` and `virtualflow check`.

    @property
    def trains_next(self) -> bool:
        """Whether the next iteration is a training step. It must follow from `parts` alone.

        Only a task with a `trained_model` is asked.
        """
        return True

    @property
    def watched(self) -> Sequence[str]:
        """The names of up to `MAX_WATCHED` variables, of which each `StepRecord` has checksums."""
        return ()

    def take_step_records(self) -> list[StepRecord]:
        """Returns the records of the steps since it was last asked. Steps count from the start of this call."""
        return []

    def variable_checksums(self) -> dict[str, str]:
        """Returns checksums of the weights and the optimizer's state, by name."""
        names = (name for name in self.parts if name not in self.script_parts)
        return {name: codec.checksum(self.parts[name].save()) for name in names}

    def state_checksum(self) -> str:
        """Returns one checksum of the weights and the optimizer's state."""
        return codec.checksum(list(self.variable_checksums().values()))

    def refuse_other_data(self, words: list[list[int]]) -> None:
        """Raises an error if a step's words show that members' data differ, so that no audit blames their devices."""

    def run_sample(self) -> tuple[str, list[Summands]]:
        """Runs one virtual node on a sample of the data, changing nothing. Returns its checksum, and the results.

        A loop of the script's own needs none, since its nodes are run again within their exchanges.
        """
        return "", []

    def observe(self) -> dict[str, str | None]:
        """Returns a hash of each piece of state, under a name that `virtualflow check` can show to a person."""
        return {name: codec.checksum(part.save()) for name, part in self.parts.items()}

    def inspect_step(self, group: Group, save_in: Path | None) -> dict[str, Any]:
        """Runs a step in place of `advance`, in a group of one. Returns a `StepInspection`'s fields, but for `call`.

        A loop of the script's own needs none. Its back end shows the step to the runtime's `inspector`.
        """
        raise FatalError("This kind of vf call cannot be replayed.")
