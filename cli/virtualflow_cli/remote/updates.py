"""Tells someone who waits for a job what has happened to it."""

import time
from collections.abc import Iterator

from virtualflow_api.job import Job
from virtualflow_cli.formatting import notable_conditions
from virtualflow_cli.output_lines import Line
from virtualflow_operator.reconcile.script_errors import in_one_line, read_error

NO_OPERATOR_SECONDS = 20


class StatusUpdates:
    """Turns a job's successive statuses into messages about resizes, conditions and failures, each only once."""

    def __init__(self) -> None:
        self._told: set[Line] = set()
        self._first_with: dict[str, str] = {}
        """For each exception, this holds the first failure that it caused."""
        self._since = time.monotonic()

    def of(self, job: Job) -> list[Line]:
        """Returns the messages about the job that no earlier call has returned."""
        new = [line for line in dict.fromkeys(self._lines(job)) if line not in self._told]
        self._told.update(new)
        return new

    def _lines(self, job: Job) -> Iterator[Line]:
        status = job.status
        if status.observed_generation == job.metadata.generation or status.finished:
            self._since = time.monotonic()
        elif time.monotonic() - self._since > NO_OPERATOR_SECONDS:
            namespace = job.metadata.namespace
            yield Line(
                None, f"No operator has answered. Check that one runs, and serves the namespace {namespace}.", True
            )
        for resize in status.resizes:
            yield Line(
                None, f"Resized: From {resize.from_} to {resize.to} worker(s) at step {resize.step} ({resize.reason})."
            )
        for condition in notable_conditions(job):
            if condition.reason != "BackOff":  # It only repeats the last failure.
                is_routine = condition.type == "Complete" or condition.reason in ("Waiting", "Suspended")
                yield Line(None, f"{condition.reason}: {condition.message}", not is_routine)
        if status.last_failure and not status.finished:
            yield Line(None, self._describe(status.last_failure, job.spec.backoff_limit + 1), True)

    def _describe(self, failure: str, limit: int) -> str:
        """Returns the message about a worker's failure. It names an exception only for the first that raised it."""
        what, _, output = failure.partition("\n")
        error = read_error(output)
        if error and self._first_with.setdefault(error.summary, failure) != failure:
            return f"{what.rstrip(':')}, with the same error as an earlier worker."
        sooner = ", or every worker fails there twice" if error and error.mistake else ""
        outlook = f"It is replaced, unless that makes {limit} failures in a row{sooner}."
        return f"{in_one_line(failure).rstrip('.')}. {outlook}"
