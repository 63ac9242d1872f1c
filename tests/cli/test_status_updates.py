"""What someone who follows a job is told about its workers' failures."""

from pathlib import Path

from virtualflow_api.job import Job
from virtualflow_cli.remote.updates import StatusUpdates

STORED = Path(__file__).parents[1] / "api" / "stored_jobs" / "0.3.0-resizing.json"


def test_an_exception_is_named_once_however_many_workers_raise_it():
    job, updates = Job.model_validate_json(STORED.read_text()), StatusUpdates()
    updates.of(job)

    def told(worker, error):
        traceback = f'Traceback (most recent call last):\n  File "/workspace/a.py", line 2, in <module>\n{error}\n'
        job.status.last_failure = f"a-{worker} exited with code 1:\n{traceback}"
        (line,) = updates.of(job)
        assert updates.of(job) == []
        return line.text

    first = told(0, "NameError: x")
    assert "NameError: x (at a.py:2)" in first and first.endswith("or every worker fails there twice.")
    assert told(1, "NameError: x") == "a-1 exited with code 1, with the same error as an earlier worker."
    other = told(2, "OSError: y")
    assert "OSError: y" in other and other.endswith("failures in a row.")
