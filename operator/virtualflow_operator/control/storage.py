"""Where a job's files go."""

import posixpath
from datetime import UTC

from virtualflow_api.job import Job
from virtualflow_api.messages import Storage


def storage_under(location: str, job: Job) -> Storage:
    """Each job gets a folder of its own, so that none can destroy the files of an earlier one with the same name."""
    metadata, checkpoint = job.metadata, job.spec.checkpoint
    assert checkpoint and metadata.creation_timestamp
    earlier = posixpath.join(location, metadata.namespace, checkpoint.name or metadata.name)
    return Storage(
        folder=f"{earlier}/{metadata.creation_timestamp.astimezone(UTC):%Y%m%dT%H%M%SZ}-{metadata.uid[:8]}",
        earlier=earlier,
        every_seconds=checkpoint.every_seconds,
        keep=checkpoint.keep,
        resume=checkpoint.resume,
        rollbacks=audit.rollbacks if (audit := job.status.ledger.audit) else [],
    )
