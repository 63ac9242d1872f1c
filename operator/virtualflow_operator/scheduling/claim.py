"""What a policy sees, and what it answers. Capacity is in units of the pool's resource, and grants are in workers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from virtualflow_operator.scheduling.scaling_model import ScalingModel


@dataclass(slots=True)
class TypeClaim:
    """What a job may have, has and has measured on each type of GPU. Counts are of workers."""

    limits: Mapping[str, int]
    """The most workers that it can use. It cannot use a type that is left out."""
    granted: Mapping[str, int] = field(default_factory=dict)
    training: Mapping[str, int] = field(default_factory=dict)
    """The members of its group, which lag behind the grant."""
    node_seconds: Mapping[str, float] = field(default_factory=dict)
    """The time of a virtual node, where it has measured that."""


@dataclass(slots=True)
class Claim:
    """One job, as a policy sees it. Times are in seconds, on any one clock."""

    name: str
    arrival: float
    priority: float
    demand: int
    """The most workers that it asks for."""
    scaling: ScalingModel
    floor: int = 1
    """The fewest workers that it runs with."""
    units: int = 1
    """The units of the pool's resource that each worker takes."""
    can_checkpoint: bool = True
    granted: int = 0
    since: float = 0
    """When it last went from no workers to some, or from some to none, or else when it arrived."""
    steps_done: float = 0
    steps_left: float | None = None
    pause_seconds: float = 0
    """How long its training stands still for a resize."""
    types: TypeClaim | None = None
    """Its relation to each type of GPU, if the supply has types."""

    @property
    def kept(self) -> int:
        """The workers that nothing takes from it, not even a loss of capacity."""
        return 0 if self.can_checkpoint else min(self.floor, self.granted)


@dataclass(frozen=True)
class Supply:
    """What a pool has to share out."""

    capacity: int
    grow_seconds: float
    """How long a new worker holds its units before it helps."""
    types: Mapping[str, int] = field(default_factory=dict)
    """The capacity by type, if there are several."""
    speeds: Mapping[str, float] = field(default_factory=dict)
    """How fast each type is for most jobs. One that is left out counts as 1."""
    mixing: bool = True


@dataclass
class Plan:
    """A policy's answer."""

    workers: dict[str, int] = field(default_factory=dict)
    """The number of workers for each job. A job that is left out gets none."""
    types: dict[str, dict[str, int]] = field(default_factory=dict)
    """Each job's workers by type, if the policy chooses them."""
    review: float | None = None
    """When the answer may change, although nothing has happened."""


Rank = tuple[float, float, str]


@dataclass(frozen=True)
class Policy:
    """A way to share a pool, as three functions."""

    rank: Callable[[Claim], Rank]
    """Orders the queue. It does not change while a job waits."""
    least: Callable[[Claim], int]
    """The fewest workers that it starts a job with."""
    allocate: Callable[[Sequence[Claim], Iterable[Claim], Supply, float], Plan]
    """Takes the jobs that have a grant, the queue in order, the supply and the time. It reads only as much of the
    queue as it must. Every job in the queue would fit an empty pool."""


def seniority(claim: Claim) -> Rank:
    return -claim.priority, claim.arrival, claim.name
