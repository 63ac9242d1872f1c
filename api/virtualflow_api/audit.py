"""What the operator and a worker tell each other when an audit has found results that differ."""

from typing import Annotated, Literal

from pydantic import Field

from virtualflow_api.bounds import Count, Name
from virtualflow_api.model import Model

MAX_DEVICES = 64
SAMPLES = 4
"""How often each device repeats the sample in a hearing."""

Position = Annotated[list[Count], Field(min_length=3, max_length=3)]
"""A generation, a call and a tick, as in a checkpoint's name. Later ones are higher."""


class Rollback(Model):
    """What workers with lower ids than `first_worker` have written after `position` is void."""

    position: Position
    first_worker: Count


class AuditResult(Model):
    """What one worker got."""

    worker: Count
    checksum: Name
    gpu: Name | None = None
    since: Position
    """From where on it has had a part in results that nobody has checked."""
    fully_checked: bool = False
    """No result of its own has gone unchecked."""


class Dispute(Model):
    """Two workers got different bits, and the group has stopped before using them."""

    step: Count
    about: Literal["node", "state", "sample"]
    """A virtual node of this step, the weights and optimizer state, or a sample of the data that all have run."""
    virtual_node: Count | None = None
    suspects: Annotated[list[AuditResult], Field(min_length=2, max_length=2)]
    third: Count | None = None
    """Another member that should compute the same bits."""
    majority: Name | None = None
    """The checksum of a state that most of their like have, if they are more than two."""
    kind: Name
    """Equal for workers that should compute the same bits."""
    passed: Position
    """Where all of them last passed an audit."""


class TieBreak(Model):
    """Ends all training. These members, and any worker outside the group, compute the same things from one state."""

    source: Count
    """The member whose state that is."""
    members: list[Count]


class DeviceSamples(Model):
    gpu: Name | None = None
    checksums: Annotated[list[Name], Field(min_length=1, max_length=SAMPLES)]


class Recomputation(Model):
    """What a worker computed in a hearing, as checksums."""

    kind: Name
    sample_data: Name
    devices: Annotated[list[DeviceSamples], Field(min_length=1, max_length=MAX_DEVICES)]
    virtual_node: Name | None = None
    """The one in dispute."""
    state: Name
    """After a step."""
