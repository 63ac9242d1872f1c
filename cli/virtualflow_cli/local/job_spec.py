"""Making the job that runs a plain command, and changing a job's spec."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from virtualflow_api.job import TRAINER, Job, JobSpec, Metadata
from virtualflow_cli.errors import UserError, explain


def job_of_command(command: Sequence[str], directory: Path) -> Job:
    """Returns a job with one worker and one virtual node, which is named after `directory`."""
    # In a container's command, $$ stands for $.
    container = {"name": TRAINER, "command": [word.replace("$", "$$") for word in command]}
    name = re.sub("[^a-z0-9]+", "-", directory.name.lower())[:40].strip("-") or "job"
    return Job(
        metadata=Metadata(name=name), spec=JobSpec(virtual_nodes=1, template={"spec": {"containers": [container]}})
    )


def revised(spec: JobSpec, **changes: Any) -> JobSpec:
    """Returns a copy of the spec with these fields changed. Raises `UserError` if that spec is not valid."""
    try:
        return JobSpec.model_validate({**spec.model_dump(), **changes})
    except ValidationError as error:
        raise UserError(explain(error)) from None
