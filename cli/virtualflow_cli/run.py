"""`virtualflow run`."""

import contextlib
import math
import sys
from argparse import Namespace
from pathlib import Path

from virtualflow_api.job import MAX_SECONDS, Job
from virtualflow_api.messages import CHECKPOINT_FAILED
from virtualflow_api.status import Phase
from virtualflow_cli.errors import UserError
from virtualflow_cli.formatting import DIGEST_MEANING
from virtualflow_cli.local import controller
from virtualflow_cli.local.folder import JobFolder
from virtualflow_cli.local.job_spec import job_of_command, revised
from virtualflow_cli.plain_text import one_line

INTERRUPTED = 130


def main(arguments: Namespace) -> int:
    folder = JobFolder(arguments.dir)
    job = controller.run(_job(arguments, folder.path), folder, arguments.engine)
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


def _job(arguments: Namespace, directory: Path) -> Job:
    if bool(arguments.file) == bool(arguments.command):
        raise UserError("Give either a manifest (-f job.yaml) or a command (-- python train.py).")
    if arguments.file:
        from virtualflow_cli.local.manifest import read_manifest  # It imports the Kubernetes client, slowly.

        job = read_manifest(arguments.file)
    elif arguments.virtual_nodes is None:
        raise UserError("Give --virtual-nodes: how many slices each batch is cut into, and so the most workers.")
    else:
        job = job_of_command(arguments.command, directory)

    flags = {
        "replicas": arguments.replicas,
        "virtual_nodes": arguments.virtual_nodes,
        "global_batch_size": arguments.batch_size,
    }
    if arguments.audit_every is not None:
        flags["audit"] = dict(job.spec.audit or {}) | {"every_steps": arguments.audit_every}
    storage = {"resume": arguments.resume} if arguments.resume else {}
    if (seconds := arguments.checkpoint_every) is not None:
        if not 0 < seconds <= MAX_SECONDS:
            raise UserError(f"--checkpoint-every is {seconds}. Give a number of seconds above 0.")
        storage["every_seconds"] = math.ceil(seconds)
    if storage:
        checkpoint = job.spec.checkpoint.model_dump() if job.spec.checkpoint else {"uri": str(directory)}
        flags["checkpoint"] = checkpoint | storage
    job.spec = revised(job.spec, **{name: value for name, value in flags.items() if value is not None})
    return job
