from pathlib import Path

import pytest

from testbed.local_job import LocalJob, virtualflow
from tests.jobs.output_files import contents

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).with_name("faulty_script.py")
STEPS = 64


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    """Runs with no audit and no fault."""
    jobs = {}

    def of(kind=""):
        if kind not in jobs:
            jobs[kind] = LocalJob(tmp_path_factory.mktemp("healthy"), SCRIPT, virtual_nodes=4, env={"KIND": kind})
            jobs[kind].start(slow=False).finish()
        return jobs[kind]

    yield of
    for job in jobs.values():
        job.destroy()


@pytest.fixture
def audited(local_job):
    def make(every=10, **env):
        job = local_job(script=SCRIPT, virtual_nodes=4, env=env, audit={"everySteps": every})
        job.spec["checkpoint"] = {"uri": str(job.folder.path), "everySeconds": 1, "keep": 2}
        return job

    return make


def caught(job):
    status = job.wait(lambda status: status.wrong_workers, "a wrong worker")
    return [(wrong.name, wrong.step) for wrong in status.wrong_workers]


def assert_ends_as(job, healthy):
    status = job.finish()
    assert (status.step, status.digest, status.last_failure) == (STEPS, healthy.status.digest, None)
    same = virtualflow("diff", healthy.folder.path, job.folder.path)
    assert (same.returncode, same.stdout) == (0, f"The runs are the same, in all {STEPS} step(s).\n")
    assert contents(job.folder.output) == contents(healthy.folder.output)
    return status


def test_a_wrong_chief_of_two_is_caught_by_a_third_and_a_trusting_job_goes_back_past_rotated_checkpoints(
    audited, healthy, tmp_path
):
    job = audited(every=30, FAULT="lasting", FROM="33")
    job.spec["audit"]["trustPassedAudits"] = True
    job.start(2)
    assert caught(job) == [("job-0", 60)]
    [back] = assert_ends_as(job, healthy()).resizes
    assert back.reason == "RolledBack" and 0 < back.step < 30

    assert virtualflow("report", job.folder.path, "-o", tmp_path / "page.html").returncode == 0
    page = (tmp_path / "page.html").read_text()
    assert "Workers that computed wrongly" in page and "job-0 computed wrongly at step 60" in page


@pytest.mark.parametrize(
    ("env", "replicas", "step"),
    [
        ({"FAULT": "nan", "FROM": "23", "WHO": "1"}, 3, 23),
        ({"FAULT": "lasting", "FROM": "62", "WHO": "1", "KIND": "coupled"}, 2, 64),
        ({"FAULT": "memory", "FROM": "21"}, 3, 24),
        ({"FAULT": "lasting", "FROM": "17", "WHO": "1", "KIND": "normalized"}, 2, 20),
    ],
    ids=[
        "at the first NaN",
        "after the last audit, in a whole-batch loss on tf.data",
        "in its weights",
        "after batch norm",
    ],
)
def test_a_fault_is_caught(audited, healthy, env, replicas, step):
    job = audited(**env).start(replicas, slow=False)
    assert caught(job) == [(f"job-{env.get('WHO', 0)}", step)]
    assert_ends_as(job, healthy(env.get("KIND", "")))


def test_a_fault_that_passed_audits_is_undone_too_and_the_last_checkpoint_is_set_aside(audited, healthy):
    job = audited(every=15, FAULT="recurring", FROM="2", KIND="coupled").start(2)
    assert caught(job) == [("job-0", 30)]
    assert [back.step for back in assert_ends_as(job, healthy("coupled")).resizes] == [0]
    [void] = job.folder.checkpoints.glob("*.vfckpt.void")
    exported = virtualflow("export", void, "-o", job.path / "void.weights.h5")
    assert exported.returncode == 0 and "set this checkpoint aside" in exported.stderr
    assert list(job.folder.void.glob("rollback-*/*.weights.h5"))


def test_auditing_every_node_raises_no_false_alarm_through_a_grow_a_kill_and_a_shrink(local_job):
    job = local_job(audit={"everySteps": 1}).start(1)
    assert "it is alone" in job.wait_condition("NotAudited").message
    job.scale(3)
    assert job.wait_training(3).condition("NotAudited").status == "False"
    job.kill(chief := job.chief)
    job.wait_training(3, without=[chief])
    job.scale(2)
    job.wait_training(2)
    status = job.finish()

    assert not status.condition("AuditMismatch") and not status.wrong_workers
    plain = local_job("plain", arguments=["--epochs", status.step // 6]).start(slow=False)
    assert status.digest == plain.finish().digest


@pytest.mark.parametrize(
    ("fault", "reason", "phrase"),
    [("inexact", "InvalidScript", "exact=False"), ("data", "DataMismatch", "data differ")],
)
def test_a_mistake_in_the_script_is_named_and_no_device_is_blamed(audited, fault, reason, phrase):
    status = audited(FAULT=fault).start(2 if fault == "data" else 1, slow=False).finish(code=1)
    assert status.condition("Failed").reason == reason and phrase in status.condition("Failed").message
    assert not status.condition("AuditMismatch")
