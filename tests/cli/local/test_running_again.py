"""`virtualflow run` on a folder that has a job, and the other commands on one whose runner has gone."""

import json
import signal
import subprocess

import psutil
import pytest

from testbed.local_job import CLI, is_running, wait_for
from testbed.numpy_training.script import STEPS
from testbed.startup import shared_starts
from tests.cli.in_process import call
from tests.cli.steps import DIGEST, finish, said, train
from virtualflow_api.job import Job
from virtualflow_cli.local.folder import JobFolder

NEVER = {"claimName": "local", "resume": "Never"}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_never_starts_an_ended_job_afresh_and_keeps_its_files(numpy_job):
    job = numpy_job(checkpoint=NEVER)
    first = finish(job.start())
    checkpoints, log = contents(job.folder.checkpoints), job.log(0)
    job.folder.output.mkdir(exist_ok=True)
    (job.folder.output / "model").write_text("first")

    job.tell("until", 0)
    job.spec["virtualNodes"] = 3  # Which only a new job may change.
    assert train(job.start(), 3).step == 3
    assert not job.folder.has_checkpoint() and not (job.folder.output / "model").exists()
    second = finish(job)

    [aside] = map(JobFolder, job.folder.earlier.iterdir())
    assert f"StartingAfresh: The earlier job's files are now in {aside.path}." in said(job)
    assert checkpoints and contents(aside.checkpoints) == checkpoints
    assert contents(aside.output) == {"model": b"first"} and (aside.logs / "worker-0.log").read_text() == log
    assert f"digest: {first.digest}" in call("status", aside.path).stdout
    assert (first.digest, second.step) == (DIGEST, STEPS) and second.digest != DIGEST
    assert job.folder.has_checkpoint()


def test_the_flag_sets_resume_and_a_job_with_no_checkpoint_has_nothing_to_export(tmp_path):
    ran = call("run", "--dir", tmp_path, "--virtual-nodes", 1, "--resume", "Never", "--", "true")
    assert JobFolder(tmp_path).store.read().spec.checkpoint.resume == "Never", ran.stderr

    exported = call("export", tmp_path, "-o", tmp_path / "model.weights.h5")
    assert exported.returncode == 2 and "There is no checkpoint in" in exported.stderr


@pytest.mark.slow
def test_never_gives_the_next_job_a_later_folder_under_a_uri(numpy_job, tmp_path):
    job = numpy_job(checkpoint={"uri": str(tmp_path / "store"), "resume": "Never"})
    finish(job.start())
    [first] = (tmp_path / "store/default/job").iterdir()
    checkpoints = contents(first / "checkpoints")

    assert finish(job.start()).digest == DIGEST
    assert "resuming" not in job.log(0)
    older, newer = sorted((tmp_path / "store/default/job").iterdir())
    assert older == first and contents(first / "checkpoints") == checkpoints and contents(newer / "checkpoints")


@pytest.mark.slow
def test_never_passes_over_checkpoints_whose_job_file_is_gone(numpy_job):
    job = numpy_job(checkpoint=NEVER)
    finish(job.start())
    job.folder.store.path.unlink()

    assert finish(job.start()).digest == DIGEST
    assert "resuming" not in job.log(0) and list(job.folder.earlier.glob("*/checkpoints/*.vfckpt"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["interrupted", "killed"])
@pytest.mark.slow
def test_never_resumes_a_job_that_has_not_ended(numpy_job, number):
    job = numpy_job(checkpoint=NEVER | {"everySeconds": 1}).start()
    train(job, 3)
    job.wait(lambda status: status.checkpoint_step or job.tell("until", status.step + 1), "a checkpoint")
    job.controller.send_signal(number)
    assert job.controller.wait(60) == (130 if number == signal.SIGINT else -number)
    job.destroy()  # Its worker too, so that only the checkpoint is left.

    assert finish(job.start()).digest == DIGEST
    assert "resuming from step" in job.log(1) and "resumes despite resume: Never" in said(job)
    assert not job.folder.earlier.exists()
    assert ("stopped. Run the same command to resume." in said(job)) == (number == signal.SIGINT)


@pytest.mark.parametrize("first", ["IfSame", "Never"])
@pytest.mark.slow
def test_never_starts_a_stopped_job_afresh_with_a_changed_script(numpy_job, first):
    job = numpy_job(checkpoint=NEVER | {"resume": first}).start()
    train(job, 3)
    job.controller.send_signal(signal.SIGINT)
    assert job.controller.wait(60) == 130
    checkpoints = contents(job.folder.checkpoints)

    job.spec["checkpoint"] = NEVER
    job.command.append("--changed")
    job.tell("until", STEPS + 1)
    assert job.start().finish().digest == DIGEST
    [aside] = map(JobFolder, job.folder.earlier.iterdir())
    assert checkpoints and contents(aside.checkpoints) == checkpoints
    assert "from step 0" in job.log(0) and "to Never" not in said(job)


@pytest.mark.slow
def test_export_gives_the_weights_of_the_job_that_started_afresh(local_job, tmp_path):
    job = local_job(arguments=["--epochs", 2], checkpoint=NEVER)
    longer = job.start(slow=False).finish().step
    job.command[-1] = "1"
    shorter = job.start(slow=False).finish().step

    assert shorter < longer
    for source, step in [(job.folder.path, shorter), (job.folder.earlier, longer)]:
        exported = call("export", source, "-o", tmp_path / "model.weights.h5")
        assert f"at step {step} " in exported.stdout, exported.stderr


@pytest.mark.slow
def test_the_commands_say_that_the_runner_has_gone(numpy_job, tmp_path):
    def shown():
        as_json = Job.model_validate(json.loads(call("status", job.folder.path, "--json").stdout)).status
        return call("status", job.folder.path).stdout, as_json

    job = numpy_job().start()
    train(job, 3)
    [pid] = job.all_pids()
    assert shown()[1].condition("RunnerGone") is None
    with subprocess.Popen([*CLI, "status", job.folder.path, "-w"], stdout=subprocess.PIPE, text=True) as watch:
        assert watch.stdout.readline() == "job: Running, 1 of 1 worker(s)\n"
        job.kill_controller()
        assert "job: Unattended, 1 of 1 worker(s)\n" in watch.stdout.read() and watch.wait() == 0
    stored = job.folder.store.read_bytes()

    text, status = shown()
    assert text.startswith("job: Unattended, 1 of 1") and "1 worker(s) are still alive" in text and is_running(pid)
    assert (status.phase, status.condition("RunnerGone").reason) == ("Running", "Unattended")
    scaled = call("scale", job.folder.path, 2)
    assert scaled.returncode == 2 and "Run that again, with --replicas 2" in scaled.stderr

    job.kill(0)
    wait_for(lambda: not is_running(pid), "the worker to die")
    text, status = shown()
    assert text.startswith("job: Stopped, 0 of 1") and str(pid) not in text
    assert (status.phase, status.workers, status.condition("RunnerGone").reason) == ("Suspended", [], "Stopped")
    assert call("scale", job.folder.path, 2).returncode == 2
    assert call("report", job.folder.path, "-o", tmp_path / "job.html").returncode == 0
    assert "<h1>job: Stopped</h1>" in (tmp_path / "job.html").read_text()
    assert job.folder.store.read_bytes() == stored

    assert finish(job.start()).digest == DIGEST
    assert "RunnerGone" not in shown()[0]


@pytest.mark.slow
def test_a_worker_logs_on_without_its_runner_and_nothing_outlasts_the_job(numpy_job):
    job = numpy_job()
    job.launcher = ["env", "--unset", shared_starts.VARIABLE]
    train(job.start(), 3)
    children = [child.pid for child in psutil.Process(job.controller.pid).children(recursive=True)]
    job.kill_controller()
    job.tell("until", 6)
    wait_for(lambda: "at step 6." in job.log(0), "output without a runner")

    assert finish(job.start()).digest == DIGEST
    assert len(children) == 3, "the warm process, a worker and its log's relay"
    wait_for(lambda: not any(map(is_running, children)), "all to end")
