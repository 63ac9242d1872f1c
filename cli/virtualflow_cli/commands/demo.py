"""Train twice, once with resizes and a kill, and compare the weights."""

import contextlib
import os
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

import click

from virtualflow_api.job import trainer_container
from virtualflow_api.status import JobStatus, Phase
from virtualflow_cli import frameworks, options
from virtualflow_cli.errors import INTERRUPTED, UserError
from virtualflow_cli.local import controller
from virtualflow_cli.local.folder import JobFolder
from virtualflow_cli.local.job_spec import job_of_command, revised

SCRIPTS = Path(__file__).parents[1] / "demo"
VIRTUAL_NODES = 8
AUDIT_STEPS = 20
FAULTY_FROM_STEP = 333


@click.command(help=__doc__)
@click.option("--flip-bits", is_flag=True, help="instead of resizing and killing, have an audit catch a faulty worker")
@options.framework("the one to train with (default: the first of these that is installed)")
def command(flip_bits: bool, framework: str | None) -> int:
    chosen = frameworks.installed(framework)[0]
    script = SCRIPTS / f"{chosen.module}_train.py"
    with tempfile.TemporaryDirectory(prefix="virtualflow-demo-") as directory:
        steady, elastic = JobFolder(Path(directory, "steady")), JobFolder(Path(directory, "elastic"))
        slow = Path(directory, "slow")

        print(f"Training a CNN on the UCI handwritten digits with {chosen.title}, on one worker.", flush=True)
        first = _train(script, steady, slow)
        if first.phase != Phase.SUCCEEDED:
            return 1 if first.finished else INTERRUPTED

        if flip_bits:
            return _show_an_audit(script, elastic, slow, first)

        print("\nTraining it again, while growing to 3 workers, killing the chief and shrinking to 2.", flush=True)
        slow.touch()
        threading.Thread(target=_disturb, args=[elastic, slow], daemon=True).start()
        second = _train(script, elastic, slow)
        if second.phase != Phase.SUCCEEDED:
            return 1 if second.finished else INTERRUPTED

        print(f"\ntest accuracy: {(elastic.path / 'output/accuracy.txt').read_text()}")
        print(f"one worker:    {first.digest}\nelastic:       {second.digest}")
        if slow.exists():
            print("The job ended before it could be disturbed, so this shows nothing.")
            return 1
    return _compare(first, second)


def _show_an_audit(script: Path, folder: JobFolder, slow: Path, first: JobStatus) -> int:
    print(f"\nTraining it again on two workers, with an audit every {AUDIT_STEPS} steps.", flush=True)
    print(f"From step {FAULTY_FROM_STEP} on, the chief flips bits, and raises no error.", flush=True)
    second = _train(script, folder, slow, faulty=True)
    if second.phase != Phase.SUCCEEDED:
        return 1 if second.finished else INTERRUPTED
    print(f"\none sound worker:  {first.digest}\nafter the fault:   {second.digest}")
    if not second.wrong_workers:
        print("No worker was caught.")
        return 1
    return _compare(first, second)


def _compare(first: JobStatus, second: JobStatus) -> int:
    print("The weights are the same, bit for bit." if first.digest == second.digest else "The weights DIFFER.")
    return int(first.digest != second.digest)


def _train(script: Path, folder: JobFolder, slow: Path, faulty: bool = False) -> JobStatus:
    job = job_of_command([sys.executable, str(script), str(slow)], folder.path)
    job.spec = revised(job.spec, virtual_nodes=VIRTUAL_NODES)
    if faulty:
        trainer_container(job.spec.template)["env"] = [{"name": "FAULTY_FROM_STEP", "value": str(FAULTY_FROM_STEP)}]
        job.spec = revised(job.spec, replicas=2, audit={"every_steps": AUDIT_STEPS})
    return controller.run(job, folder, echo=False).status


def _disturb(folder: JobFolder, slow: Path) -> None:
    """Grows the job, kills its chief and shrinks it.

    Then it removes `slow`, which lets the script run at full speed.
    """

    def train_a_little(workers: int, without: int | None = None) -> JobStatus:
        since = None
        while True:
            with contextlib.suppress(UserError):  # The job may not have been written yet.
                status = folder.store.read().status
                if status.replicas == workers and all(worker.pid != without for worker in status.workers):
                    since = status.step if since is None else since
                    if status.step > since:
                        return status
            time.sleep(0.05)

    train_a_little(1)
    folder.store.patch(replicas=3)
    chief = next(worker for worker in train_a_little(3).workers if worker.chief)
    assert chief.pid
    print(f"Killing {chief.name}.", flush=True)
    os.kill(chief.pid, signal.SIGKILL)
    train_a_little(3, without=chief.pid)
    folder.store.patch(replicas=2)
    train_a_little(2)
    slow.unlink()
