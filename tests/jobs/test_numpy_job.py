"""The trainer's core in real processes, with NumPy as the framework."""

import shlex
import signal
from pathlib import Path

import pytest

from testbed.local_job import is_running, virtualflow, wait_for
from testbed.numpy_training import script
from tests.harness.manual import ROOT
from virtualflow.core.comm.sockets import files_needed
from virtualflow_api import __version__
from virtualflow_api.messages import PROTOCOL

SCRIPT = Path(__file__).with_name("numpy_script.py")
VIRTUAL_NODES = 6
ENVIRONMENT = {"PYTHONPATH": f"{ROOT}/api:{ROOT}/trainer:{ROOT}"}


@pytest.fixture
def job(local_job):
    job = local_job(script=SCRIPT, virtual_nodes=VIRTUAL_NODES, env=ENVIRONMENT)
    job.tell("until", 0)
    return job


def train(job, until, workers, without=()):
    job.wait_training(workers, without, steps=0)
    job.tell("until", until)
    return job.wait(lambda status: status.step >= until, f"step {until}")


def finish_undisturbed(job):
    job.tell("until", script.STEPS + 1)
    status, expected = job.finish(), script.undisturbed(VIRTUAL_NODES)

    assert (status.step, status.digest) == (script.STEPS, expected["final"]["digest"])
    assert {name: file for notes in job.notes("saved").values() for n in notes for name, file in n.items()} == expected
    return status


def test_a_job_that_grows_loses_its_chief_and_shrinks_ends_undisturbed_without_tensorflow(job):
    train(job.start(1), until=3, workers=1)
    job.scale(3)
    train(job, until=12, workers=3)
    job.kill(chief := job.chief)
    train(job, until=33, workers=3, without=[chief])  # Into the script's last call.
    job.scale(2)
    train(job, until=37, workers=2)
    status = finish_undisturbed(job)

    assert f"job-{chief} was killed by SIGKILL" in status.last_failure
    assert (status.resizes[-1].from_, status.resizes[-1].to) == (3, 2)
    logs = virtualflow("logs", job.folder.path).stdout
    assert f"[job-{chief}] virtualflow: from step 0" in logs and "[job-3] " in logs
    loaded = job.notes("frameworks")
    assert len(loaded) == 4 and not any(names for notes in loaded.values() for names in notes)


@pytest.mark.slow
def test_a_large_state_gets_a_checkpoint_at_a_shrink_but_none_at_a_grow(job):
    job.tell("large-state-bytes", 0)
    train(job.start(1), until=1, workers=1)
    job.scale(2)
    grown = train(job, until=4, workers=2).resizes[-1].step
    job.scale(1)
    shrunk = job.wait_training(1, steps=0).resizes[-1].step
    job.wait(lambda status: status.checkpoint_step == shrunk, "the shrink's checkpoint")

    assert 0 < grown < shrunk and len(list(job.folder.path.glob("checkpoints/*.vfckpt"))) == 1


@pytest.mark.parametrize(
    ("setting", "value", "reason", "phrases"),
    [
        ("release", "99.0.0", "ReleaseMismatch", [f"runs VirtualFlow {__version__}", "runs 99.0.0", "suspend"]),
        ("operator-protocol", PROTOCOL + 1, "ProtocolMismatch", [f"protocol {PROTOCOL + 1}", f"operator {PROTOCOL}"]),
    ],
    ids=["between workers", "with the operator"],
)
@pytest.mark.slow
def test_a_newcomer_of_another_version_is_refused_by_name_and_its_process_ends(job, setting, value, reason, phrases):
    train(job.start(2), until=3, workers=2)
    group = job.pids
    job.tell(setting, value)
    job.scale(3)

    refused = job.wait_condition("WorkerRefused")
    assert refused.reason == reason
    assert "job-2" in refused.message and all(phrase in refused.message for phrase in phrases), refused.message
    [pid] = job.notes("pid")[2]
    wait_for(lambda: not is_running(pid) and pid not in job.all_pids(), "the newcomer to be removed")

    train(job, until=10, workers=2)
    assert job.pids == group
    finish_undisturbed(job)


@pytest.mark.slow
def test_a_newcomer_with_too_few_open_files_says_so_and_the_group_trains_on(job):
    job.tell("open-files", limit := files_needed(1))
    train(job.start(2), until=3, workers=2)
    group = job.pids
    job.scale(3)

    refused = job.wait_condition("WorkerRefused")
    assert refused.reason == "TooFewOpenFiles"
    assert f"needs {files_needed(2)} open files to reach 2 other workers" in refused.message
    assert f"its hard limit is {limit}" in refused.message

    train(job, until=10, workers=2)
    assert job.pids == group
    finish_undisturbed(job)


@pytest.mark.slow
def test_a_member_with_too_few_open_files_for_a_larger_group_says_so_and_keeps_its_state(job):
    job.tell("open-files", files_needed(0))
    train(job.start(1), until=3, workers=1)
    group = job.pids
    (job.control / "open-files").unlink()
    job.scale(2)

    job.wait(lambda status: len(status.membership.members) == 2, "the newcomer to be named")
    assert f"its hard limit is {files_needed(0)}" in job.wait_condition("NotConnected").message

    job.scale(1)
    train(job, until=10, workers=1)
    assert job.pids == group
    finish_undisturbed(job)


@pytest.mark.slow
def test_a_group_of_another_protocol_than_the_operators_is_left_to_train_to_its_end(job):
    train(job.start(2), until=3, workers=2)
    job.tell("group-protocol", PROTOCOL + 1)
    job.tell("until", 6)
    assert f"protocol {PROTOCOL + 1}" in job.wait_condition("ProtocolMismatch").message
    job.scale(3)

    finish_undisturbed(job)
    assert sorted(job.notes("pid")) == [0, 1] and not job.notes("foreign-orders")


def test_a_script_under_a_shell_hands_over_when_the_shell_is_terminated(job):
    job.command = ["sh", "-c", f"{shlex.join(job.command)}; exit $$?"]
    train(job.start(1), until=3, workers=1)
    assert job.pids[0] != job.notes("pid")[0][0]
    job.kill(0, number=signal.SIGTERM)
    resize = train(job, until=9, workers=1, without=[0]).resizes[-1]
    assert resize.step >= 3 and resize.reason == "Preempted"
    assert finish_undisturbed(job).last_failure is None


@pytest.mark.slow
def test_storage_that_is_away_at_the_start_and_at_the_end_costs_no_failure(job, picky_s3, s3_uri):
    job.spec |= {"checkpoint": {"uri": s3_uri}, "backoffLimit": 0}
    job.env |= picky_s3.environment
    picky_s3.away = True
    assert "cannot be reached" in job.start(2).wait_condition("StorageAway").message
    picky_s3.away = False
    assert train(job, until=3, workers=2).condition("StorageAway").status == "False"

    picky_s3.away, picky_s3.turned_away = True, 0
    job.tell("until", script.STEPS + 1)
    job.wait_condition("CheckpointFailed")
    job.wait(lambda status: status.step == script.STEPS, "the last step")
    assert picky_s3.turned_away
    picky_s3.away = False
    assert finish_undisturbed(job).last_failure is None


@pytest.mark.parametrize("kind", ["gcs", "azure"])
@pytest.mark.slow
def test_a_job_resumes_from_a_bucket_of_another_cloud(job, kind, request):
    job.spec["checkpoint"] = {"uri": request.getfixturevalue(f"{kind}_uri")}
    train(job.start(1), until=3, workers=1)
    job.kill(0, number=signal.SIGTERM)
    assert train(job, until=9, workers=1, without=[0]).resizes[-1].step >= 3
    assert finish_undisturbed(job).last_failure is None


@pytest.mark.slow
def test_a_volume_that_hangs_is_named_and_stops_neither_steps_nor_resizes(job, freezing_disk):
    job.spec["checkpoint"] = {"uri": str(freezing_disk.path), "everySeconds": 1}
    job.tell("hung-seconds", 2)
    train(job.start(2), until=3, workers=2)
    with freezing_disk.frozen():
        job.scale(3)
        train(job, until=12, workers=3)
        assert "slow or hangs" in job.wait_condition("CheckpointFailed").message
        assert (train(job, until=33, workers=3).checkpoint_step or 0) <= 3  # Through the end of a call, too.
    assert finish_undisturbed(job).condition("CheckpointFailed").status == "False"
