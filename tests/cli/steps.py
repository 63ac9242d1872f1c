"""What the tests of `virtualflow run` do with their jobs."""

import json

from testbed.local_job import python_path
from testbed.numpy_training import script
from tests.harness.manual import ROOT

PYTHON_PATH = python_path(ROOT)
"""With this path, a worker can import the NumPy back end."""
DIGEST = script.undisturbed(2)["final"]["digest"]


def manifest_of(command, env=(), metadata=None, **spec):
    container = {"name": "trainer", "command": command, "env": [{"name": name, "value": value} for name, value in env]}
    return json.dumps(
        {
            "apiVersion": "virtualflow.dev/v1alpha1",
            "kind": "VirtualFlowJob",
            "metadata": {"name": "job", **(metadata or {})},
            "spec": {"virtualNodes": 2, "template": {"spec": {"containers": [container]}}, **spec},
        }
    )


def train(job, until):
    job.tell("until", until)
    return job.wait(lambda status: status.step >= until and status.replicas, f"step {until}")


def finish(job, code=0):
    job.tell("until", script.STEPS + 1)
    return job.finish(code)


def said(job):
    """Returns what the job's `virtualflow run` commands have written to standard error."""
    return (job.path / "controller.log").read_text()
