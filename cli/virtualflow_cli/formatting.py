"""Words a job's figures and conditions in the same way for every command."""

from virtualflow_api.job import Job
from virtualflow_api.status import Condition
from virtualflow_cli.plain_text import one_line

DIGEST_MEANING = "the model as the last vf.fit or vf.epochs left it, whatever the script loaded or changed afterwards"


def printable(text: str) -> str:
    """Returns the text without the characters that a terminal would obey, or that a page cannot hold."""
    return "\n".join(map(one_line, text.split("\n")))


def duration(seconds: float) -> str:
    """Returns a time in its two largest units, such as "1 h 2 min"."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = [(days, "d"), (hours, "h"), (minutes, "min"), (seconds, "s")]
    first = next((index for index, (count, _) in enumerate(parts) if count), 3)
    return " ".join(f"{count} {unit}" for count, unit in parts[first : first + 2])


def progress(job: Job) -> str:
    """Returns one line with the job's step, its speed and the time that is left."""
    status = job.status
    parts = [f"step {status.step}"]
    if status.total_steps:
        parts[0] += f" of {status.total_steps} ({100 * status.step // status.total_steps}%)"
    if status.examples_per_second:
        parts.append(f"{status.examples_per_second:.0f} examples/s")
    if status.seconds_left is not None and not status.finished:
        parts.append(f"about {duration(status.seconds_left)} left")
    return ", ".join(parts)


def latest_metrics(job: Job) -> str:
    return one_line(", ".join(f"{name} {value:.4g}" for name, value in job.status.metrics.items()))


def notable_conditions(job: Job) -> list[Condition]:
    """Returns the conditions that are true, except for WorkersReady, which is notable only when it is not."""
    return [c for c in job.status.conditions if (c.status == "True") != (c.type == "WorkersReady")]
