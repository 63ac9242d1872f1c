"""What the operator and a worker tell each other when an audit has found results that differ."""

from typing import Annotated, Literal

from pydantic import Field

from virtualflow_api.bounds import Count, Name
from virtualflow_api.model import Model

MAX_DEVICES = 64
SAMPLES = 4
"""How often each device repeats the sample in a tie-break."""

Position = Annotated[list[Count], Field(min_length=3, max_length=3)]
"""A generation, a call and an iteration, as in a checkpoint's name. Later positions compare higher."""


class Rollback(Model):
    """What workers with lower ids than `first_worker` have written after `position` is void."""

    position: Position
    first_worker: Count


class AuditResult(Model):
    """The result that one worker got in an audit."""

    worker: Count
    checksum: Name
    gpu: Name | None = None
    since: Position
    """The position from which it has contributed to results that nobody has checked."""
    fully_checked: bool = False
    """Whether every result of its own has been checked."""


class Dispute(Model):
    """Two workers got different bits, and the group has stopped before using them."""

    step: Count
    about: Literal["node", "state", "sample"]
    """What differs: a virtual node of this step, the weights and optimizer state, or a sample that all have run."""
    virtual_node: Count | None = None
    suspects: Annotated[list[AuditResult], Field(min_length=2, max_length=2)]
    third: Count | None = None
    """Another member that should compute the same bits."""
    majority: Name | None = None
    """The checksum of the state that most comparable workers have, if there are more than two of them."""
    kind: Name
    """A name that is equal for workers that should compute the same bits."""
    passed: Position
    """The position at which all of them last passed an audit."""


class TieBreak(Model):
    """A request that ends all training. These members, and any newcomer, recompute the same things from one state."""

    source: Count
    """The member whose state they start from."""
    members: list[Count]


class DeviceSamples(Model):
    """The checksums that one device got from repeating the same sample."""

    gpu: Name | None = None
    checksums: Annotated[list[Name], Field(min_length=1, max_length=SAMPLES)]


class Recomputation(Model):
    """The checksums of what a worker computed in a tie-break."""

    kind: Name
    sample_data: Name
    devices: Annotated[list[DeviceSamples], Field(min_length=1, max_length=MAX_DEVICES)]
    virtual_node: Name | None = None
    """The checksum of the virtual node in dispute."""
    state: Name
    """The checksum of the state after one step."""
