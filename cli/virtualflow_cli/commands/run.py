"""Run a job as local processes. Run again on the same DIR, it resumes as --resume says."""

import contextlib
import math
import sys
from pathlib import Path
from typing import Any

import click

from virtualflow_api.job import MAX_SECONDS, Job, JobSpec
from virtualflow_api.messages import CHECKPOINT_FAILED
from virtualflow_api.status import Phase
from virtualflow_cli import options
from virtualflow_cli.errors import INTERRUPTED, UserError
from virtualflow_cli.formatting import DIGEST_MEANING
from virtualflow_cli.local import controller
from virtualflow_cli.local.folder import JobFolder
from virtualflow_cli.local.job_spec import job_of_command, revised
from virtualflow_cli.plain_text import one_line


@click.command(help=__doc__)
@click.option(
    "--dir",
    "directory",
    required=True,
    type=Path,
    metavar="DIR",
    help="the folder for the job's state, logs and checkpoints",
)
@click.option(
    "-f", "--file", metavar="FILE", help="a VirtualFlowJob manifest, or - for standard input; other flags override it"
)
@click.option("--replicas", type=int, metavar="N", help="workers to start with (default 1)")
@click.option("--virtual-nodes", type=int, metavar="V", help="slices of each batch; needed without -f")
@options.batch_size
@click.option("--checkpoint-every", type=float, metavar="SECONDS", help="the time between checkpoints (default 300)")
@options.resume
@options.audit_every
@click.option(
    "--engine",
    type=click.Choice(["zeromq", "nccl", "tensorflow"]),
    default="zeromq",
    help="nccl, or its older name tensorflow, uses NCCL between GPUs, and otherwise TCP on loopback "
    "(default zeromq, on Unix sockets and shared memory)",
)
@options.script("the command that each worker runs")
def command(directory: Path, file: str | None, engine: str, script: tuple[str, ...], **flags: Any) -> int:
    folder = JobFolder(directory)
    if bool(file) == bool(script):
        raise UserError("Give either a manifest (-f job.yaml) or a command (-- python train.py).")
    if file:
        from virtualflow_cli.local.manifest import read_manifest  # It imports the Kubernetes client, which is slow.

        job = read_manifest(file)
    elif flags["virtual_nodes"] is None:
        raise UserError("Give --virtual-nodes: how many slices each batch is cut into, and so the most workers.")
    else:
        job = job_of_command(script, folder.path)
    job.spec = _overridden(job.spec, folder, **flags)
    return _tell_outcome(controller.run(job, folder, "zeromq" if engine == "zeromq" else "tensorflow"), folder)


def _overridden(
    spec: JobSpec,
    folder: JobFolder,
    replicas: int | None,
    virtual_nodes: int | None,
    batch_size: int | None,
    checkpoint_every: float | None,
    resume: str | None,
    audit_every: int | None,
) -> JobSpec:
    """Returns the spec with a field changed for each flag that was given."""
    changes: dict[str, Any] = {"replicas": replicas, "virtual_nodes": virtual_nodes, "global_batch_size": batch_size}
    if audit_every is not None:
        changes["audit"] = dict(spec.audit or {}) | {"every_steps": audit_every}
    storage: dict[str, Any] = {"resume": resume} if resume else {}
    if checkpoint_every is not None:
        if not 0 < checkpoint_every <= MAX_SECONDS:
            raise UserError(f"--checkpoint-every is {checkpoint_every}. Give a number of seconds above 0.")
        storage["every_seconds"] = math.ceil(checkpoint_every)
    if storage:
        checkpoint = spec.checkpoint.model_dump() if spec.checkpoint else {"uri": str(folder.path)}
        changes["checkpoint"] = checkpoint | storage
    return revised(spec, **{name: value for name, value in changes.items() if value is not None})


def _tell_outcome(job: Job, folder: JobFolder) -> int:
    """Says how the job ended, and returns the exit code."""
    if job.status.phase == Phase.SUCCEEDED:
        if job.status.digest:
            _say(f"the digest is of {DIGEST_MEANING}.")
            print(f"digest: {job.status.digest}")
        return 0
    if job.status.phase == Phase.FAILED:
        _say(f"the job failed. Its logs are in {folder.logs}.")
        return 1
    if (failed := job.status.condition(CHECKPOINT_FAILED)) and failed.status == "True":
        _say(f"{CHECKPOINT_FAILED}: {failed.message}")
    _say(_what_is_kept(job, folder))
    return INTERRUPTED


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # The terminal may be gone, or be a file on a full disk.
        print(f"virtualflow: {one_line(text)}", file=sys.stderr)


def _what_is_kept(job: Job, folder: JobFolder) -> str:
    """Says from where an interrupted job would resume."""
    step, saved = job.status.step, job.status.checkpoint_step
    is_here = job.spec.checkpoint is not None and job.spec.checkpoint.uri == str(folder.path)
    if is_here and not folder.has_checkpoint():
        return f"stopped at step {step}, with no checkpoint. The same command starts the job over."
    if not is_here and saved is None:  # Only workers can look under a `uri`.
        return f"stopped at step {step}, with no checkpoint reported. Without one, the same command starts it over."
    if saved is not None and saved >= step:
        return "stopped. Run the same command to resume."
    earlier = "an earlier one" if saved is None else f"that of step {saved}"
    return f"stopped at step {step}, with no checkpoint of that step. Run the same command to resume from {earlier}."
