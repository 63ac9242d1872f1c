"""What suspending and resuming mean, for a local job as for one on a cluster."""

from virtualflow_api.job import Job
from virtualflow_api.status import Phase
from virtualflow_cli.output_lines import warn
from virtualflow_cli.plain_text import one_line


def has_taken_effect(job: Job) -> bool:
    """Returns whether a job that is to be suspended has no workers, or any other job trains."""
    status = job.status
    is_as_asked = status.phase == Phase.SUSPENDED if job.spec.suspend else status.replicas > 0
    return is_as_asked and status.observed_generation == job.metadata.generation


def tell_outcome(job: Job) -> int:
    """Says what has become of a job that was to be suspended or resumed, and returns the command's exit code."""
    name, status = one_line(job.metadata.name), job.status
    if failed := status.condition("Failed"):
        warn(f"{name} has failed. {failed.reason}: {failed.message}")
        return 1
    if status.finished:
        print(f"{name} has succeeded")
    elif not job.spec.suspend:
        print(f"{name} resumed, with {status.replicas} of {job.spec.replicas} worker(s) so far")
    else:
        print(f"{name} suspended at step {status.step}")
        if (saved := status.checkpoint_step or 0) < status.step:
            warn(f"No checkpoint of that step was reported, so the job may resume from step {saved}.")
    return 0
