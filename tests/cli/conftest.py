from pathlib import Path

import pytest

from tests.cli.steps import PYTHON_PATH
from virtualflow_cli.local.folder import JobFolder


@pytest.fixture
def numpy_job(local_job):
    """Makes jobs whose workers need no TensorFlow. They train up to the step that they are told as `until`."""

    def make(on=None, env=None, **spec):
        script, env = Path(__file__).with_name("printing_script.py"), {"PYTHONPATH": PYTHON_PATH, **(env or {})}
        job = local_job(script=script, virtual_nodes=2, env=env, **spec)
        job.folder = JobFolder(on / "run") if on else job.folder
        job.tell("until", 0)
        return job

    return make
