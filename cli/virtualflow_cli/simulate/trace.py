"""Reads a trace, which is a CSV file with one job for the simulator on each line."""

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from virtualflow_api.job import MAX_PRIORITY, MAX_VIRTUAL_NODES
from virtualflow_cli.simulate.csv_table import TableError, read_table

COLUMNS = ("name", "arrival_seconds", "priority", "gpus", "virtual_nodes", "duration_seconds", "serial_fraction")
OPTIONAL_COLUMNS = ("min_gpus",)
MODEL_COLUMNS = ("model", "batch_size")
"""These columns pick a job's row in a speed table, and are read only when there is one."""
MAX_SECONDS = 10**11


class TraceJob(BaseModel):
    """One line of a trace.

    On g GPUs the job takes `duration * (s + (1 - s) * ceil(V / g) / ceil(V / gpus))`, where s is its serial fraction
    and V its virtual nodes.
    """

    model_config = ConfigDict(allow_inf_nan=False, frozen=True)

    name: str
    arrival_seconds: float = Field(ge=0, le=MAX_SECONDS)
    priority: float = Field(gt=0, le=MAX_PRIORITY)
    gpus: int = Field(ge=1, le=MAX_VIRTUAL_NODES)
    virtual_nodes: int = Field(ge=1, le=MAX_VIRTUAL_NODES)
    duration_seconds: float = Field(ge=0.001, le=MAX_SECONDS)
    serial_fraction: float = Field(ge=0, le=1)
    min_gpus: int = Field(1, ge=1)
    model: str | None = None
    batch_size: float | None = None


def read_trace(data: bytes, with_models: bool = False) -> list[TraceJob]:
    """Returns the jobs in the order of the file. Raises `TableError` for a line that is no valid job."""
    trace, optional = [], OPTIONAL_COLUMNS + MODEL_COLUMNS * with_models
    for cells, values in read_table(data, COLUMNS, optional, numeric={*COLUMNS, *optional} - {"name", "model"}):
        try:
            job = TraceJob.model_validate(values)
        except ValidationError as error:
            problem = error.errors()[0]
            cell = cells[str(problem["loc"][0])]
            raise cell.error(f"{cell.text!r} {problem['msg'].removeprefix('Input ')}.") from None
        if job.gpus > job.virtual_nodes:
            raise cells["gpus"].error(f"{job.gpus} GPUs need a virtual node each, and the job has {job.virtual_nodes}.")
        if job.min_gpus > job.gpus:
            raise cells["min_gpus"].error(f"{job.min_gpus} is more than the job's {job.gpus} GPUs.")
        trace.append(job)
    if not trace:
        raise TableError("it has a header, but no jobs.")
    return trace
