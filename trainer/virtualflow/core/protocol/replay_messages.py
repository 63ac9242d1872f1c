"""What `virtualflow replay` asks of the script's process, and what it gets back."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict

REPLAY_VARIABLE = "VIRTUALFLOW_REPLAY"
FINDINGS = "findings.json"
STEPS_TAKEN = "steps"


class ReplayRequest(BaseModel):
    """Which step to replay, and from which checkpoint."""

    step: int
    storage: str
    """The job's folder, which is only read."""
    checkpoint: str | None
    """The name of the checkpoint to start from."""
    virtual_nodes: int
    global_batch_size: int | None
    scratch: Path
    """This folder gets `FINDINGS`, `STEPS_TAKEN`, and whatever the script writes to its output folder."""
    save_in: Path | None


class _Figures(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")


class Gradients(_Figures):
    """The loss and the gradients of a batch, or of a virtual node as if that were a batch."""

    loss: float
    gradient_norm: float
    layer: str | None
    """The layer with the largest gradient, or the first in the backward pass whose gradient is not finite."""
    layer_norm: float


class NodeGradients(Gradients):
    """The loss and the gradients of one virtual node, with its rows and any error that it raised."""

    rows: int
    examples: list[int] | None
    error: str | None = None


class StepInspection(_Figures):
    """What was found in the replayed step."""

    call: int
    epoch: int
    batch: Gradients
    virtual_nodes: list[NodeGradients]


class RecordCheck(BaseModel):
    """How the replayed steps compare with the job's step records."""

    from_step: int = 0
    compared_steps: int = 0
    is_recorded: bool = False
    """Whether the requested step itself is among the compared ones."""
    first_other_step: int | None = None
    other_data: bool = False
    """Whether the data differed at that step."""
    other_settings: str = ""
    other_numerics: str = ""


class Findings(_Figures):
    """All that the script's process tells `virtualflow replay`."""

    inspection: StepInspection
    check: RecordCheck
