"""The NumPy script that owns its loop, as a worker. It waits at the step in the file `until`, and injects faults.

The file `kill.WORKER` names a step in whose second sum that worker dies. With `miss.WORKER`, that worker loses the
result of that step's first sum, which the others have got.
"""

import json
import os
import signal
import time
from pathlib import Path

from testbed.numpy_training import backend, own_loop
from virtualflow.core.group import catch_up_client
from virtualflow.core.group.connected_group import ConnectedGroup
from virtualflow.core.task import Interrupted
from virtualflow.core.worker.worker import ElasticWorker

CONTROL = Path(os.environ["CONTROL"])
catch_up_client.TIMEOUT_SECONDS = 0.5  # The group stands still for the test, so a newcomer need not wait for it.
worker = ElasticWorker.from_environment()
me = worker.config.id


def note(kind, value):
    with (CONTROL / f"notes.{kind}.{me}").open("a") as file:
        print(json.dumps(value), file=file)


def fires(fault):
    """A fault that is due fires once the other members have begun the step's second sum."""
    path, step = CONTROL / f"{fault}.{me}", worker.progress.step + 1
    if is_due := path.exists() and int(path.read_text()) == step:
        for other in set(worker.machine.life.membership.member_ids) - {me}:
            while json.dumps([step, 1]) not in (CONTROL / f"notes.node.{other}").read_text():
                time.sleep(0.02)
        path.rename(CONTROL / f"fired.{fault}.{me}")
    return is_due


def may_go_on(life):
    is_settled = life.in_group and life.newest.number == life.membership.number
    return not is_settled or worker.progress.step < int((CONTROL / "until").read_text())


def work(step, half):
    while not may_go_on(worker.machine.life):
        worker.machine.wait_until(may_go_on, 0.05)
    note("node", [step, half])
    if half and fires("kill"):
        os.kill(os.getpid(), signal.SIGKILL)


def log(step, digest):
    note("step", [step, digest])
    if worker.is_chief():
        note("chief", step)


def sum_or_miss(*arguments):
    total = whole_sum(*arguments)
    if fires("miss"):
        raise Interrupted("the result was lost")
    return total


whole_sum, ConnectedGroup.sum = ConnectedGroup.sum, sum_or_miss
backend.start(worker)
own_loop.train(worker, worker.config.virtual_nodes, work, log)
