"""What `virtualflow replay` asks of the script's process, and what it gets back."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict

REPLAY_VARIABLE = "VIRTUALFLOW_REPLAY"
FINDINGS = "findings.json"
STEPS_TAKEN = "steps"


class ReplayRequest(BaseModel):
    step: int
    storage: str
    """The job's folder, which is only read."""
    checkpoint: str | None
    """The name of the one to start from."""
    virtual_nodes: int
    global_batch_size: int | None
    scratch: Path
    """It gets `FINDINGS`, `STEPS_TAKEN`, and whatever the script writes to its output folder."""
    save_in: Path | None


class _Figures(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")


class Gradients(_Figures):
    """Of a batch, or of a virtual node as if it were one."""

    loss: float
    gradient_norm: float
    layer: str | None
    """With the largest gradient, or the first in the backward pass whose gradient is not finite."""
    layer_norm: float


class NodeGradients(Gradients):
    rows: int
    examples: list[int] | None
    error: str | None = None


class StepInspection(_Figures):
    call: int
    epoch: int
    batch: Gradients
    virtual_nodes: list[NodeGradients]


class RecordCheck(BaseModel):
    from_step: int = 0
    compared_steps: int = 0
    is_recorded: bool = False
    """The step itself is among those."""
    first_other_step: int | None = None
    other_data: bool = False
    """At that step."""
    other_settings: str = ""
    other_numerics: str = ""


class Findings(_Figures):
    inspection: StepInspection
    check: RecordCheck
