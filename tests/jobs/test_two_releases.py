"""This release beside the last one, whose source is taken from the repository's history."""

import asyncio
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from testbed.ports import own_address
from tests.harness.manual import ROOT
from tests.jobs import test_numpy_job as numpy_job
from virtualflow_api import __version__, tls
from virtualflow_operator.control.agent_client import HttpAgentClient
from virtualflow_operator.control.agents import AgentLink
from virtualflow_operator.control.poll_budget import PollBudget
from virtualflow_operator.reconcile.view import Contact

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).with_name("two_releases_script.py")
STEPS_PER_EPOCH = 3
PACKAGES = "api", "trainer", "operator", "cli"
OLD_RELEASE, OLD_COMMIT = "0.3.0", "9962248"


@pytest.fixture(scope="module")
def old_source(tmp_path_factory):
    command = ["git", "archive", OLD_COMMIT, *PACKAGES, "testbed"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this clone lacks {OLD_COMMIT}, the commit of {OLD_RELEASE}. Run `git fetch --unshallow`.")
    folder = tmp_path_factory.mktemp("old-release")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def path_of(source):
    return {"PYTHONPATH": os.pathsep.join(str(source / package) for package in PACKAGES)}


def undisturbed_digest(step, folder):
    command = [sys.executable, SCRIPT, str(step // STEPS_PER_EPOCH - 1)]
    run = subprocess.run(command, cwd=folder, env=os.environ | {"CONTROL": str(folder)}, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stdout.split()[-1]


def test_a_newcomer_of_the_last_release_is_refused_by_name_and_the_group_trains_on(local_job, old_source):
    job = local_job(script=numpy_job.SCRIPT, virtual_nodes=numpy_job.VIRTUAL_NODES, env=numpy_job.ENVIRONMENT)
    job.tell("until", 0)
    before = numpy_job.train(job.start(2), until=3, workers=2)
    pids = job.pids
    job.tell("source", old_source)
    job.scale(3)

    refused = job.wait_condition("WorkerRefused")
    assert refused.reason == "ProtocolMismatch" and "job-2 speaks protocol 1" in refused.message

    after = numpy_job.train(job, until=10, workers=2)
    assert (job.pids, after.membership.number) == (pids, before.membership.number)
    assert numpy_job.finish_undisturbed(job).failures == 0


def test_an_agent_of_the_last_release_is_known_over_tcp_and_not_taken_for_silent(old_source):
    address = own_address()
    serve = f"from virtualflow.worker.agent import Agent; Agent('{address}', 7470, 't', None); print(); input()"

    async def contact():
        told = asyncio.Event()
        link = AgentLink(0, HttpAgentClient(address, tls.client_context("key")), 1, PollBudget(), lambda _: told.set())
        await told.wait()
        await link.close()
        return link.contact

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | path_of(old_source)}
    with subprocess.Popen([sys.executable, "-uc", serve], **pipes) as agent:
        agent.stdout.readline()
        assert asyncio.run(contact()) == Contact(other_protocol=1)


def test_a_job_that_the_last_release_stopped_resumes_with_the_same_bits(local_job, old_source, tmp_path):
    job = local_job(script=SCRIPT, virtual_nodes=4)
    job.tell("source", old_source)
    job.launcher = ["env", *map("=".join, path_of(old_source).items())]
    job.start(1).wait_training(1, steps=2 * STEPS_PER_EPOCH)
    job.controller.send_signal(signal.SIGINT)
    job.controller.wait(60)
    stopped = job.status
    assert stopped.phase == "Suspended"

    job.tell("source", ROOT)
    job.launcher = []
    job.start(2).wait_training(2)
    status = job.finish()

    assert job.notes("release") == {0: [OLD_RELEASE], 1: [__version__], 2: [__version__]}
    steps = job.notes("step")
    assert steps[0][-1] == stopped.step
    assert steps[1] == steps[2] == list(range(stopped.step + 1, status.step + 1))
    assert status.last_failure is None
    assert status.digest == undisturbed_digest(status.step, tmp_path)
