"""The NumPy script that owns its loop, as a worker. It waits at the step in the file `until`, and injects faults.

A file `FAULT.WORKER` names the step at which that worker has the fault:

- `kill`: it dies in the step's second sum.
- `miss`: it loses the result of the step's first sum, which the others have got.
- `linger`: it ends the step only when its group has been interrupted, while the others have begun the next.
- `wrong`: its device flips a bit of every gradient from then on, and `nan`: it spoils one gradient altogether.
- `wrong-after-loss`: it is `wrong` from then on, but only in a group of two.
- `break`: the step's first sum breaks on it, and it is `wrong` from then on.
- `drift`: it changes its weights, as chief-only code might.
- `other`: it has other numerics, and rounds every update in its own way from then on.
- `raise.any`: every virtual node raises an error.

While the file `cold` exists a newcomer's warm-up lasts, and while `forget` does the members forget newcomers at once.
"""

import json
import os
import signal
import time
from pathlib import Path

import numpy as np

from testbed.numpy_training import own_loop
from testbed.numpy_training.backend import Cpu, NumPyTensors
from testbed.numpy_training.tasks import flipped
from virtualflow.core import runtime
from virtualflow.core.backend import Backend
from virtualflow.core.group import catch_up_client, catch_up_log
from virtualflow.core.group.connected_group import ConnectedGroup
from virtualflow.core.task import Interrupted

CONTROL = Path(os.environ["CONTROL"])
# Where the group stands still for the test, a newcomer need not wait for it.
catch_up_client.TIMEOUT_SECONDS = float(os.environ.get("CATCH_UP_SECONDS", "0.5"))
worker = runtime.find_worker(exact=True)
me, is_replay = worker.config.id, not hasattr(worker, "machine")


def note(kind, value):
    with (CONTROL / f"notes.{kind}.{me}").open("a") as file:
        print(json.dumps(value), file=file)


def armed(fault):
    path = CONTROL / f"{fault}.{me}"
    return int(path.read_text()) if path.exists() else own_loop.STEPS + 1


def fires(fault, others_reach=None):
    """A fault that is due fires once the other members have run a node for the sum that `others_reach`."""
    if is_due := armed(fault) == worker.progress.step + 1:
        for other in set(worker.machine.life.membership.member_ids) - {me} if others_reach else ():
            while json.dumps(others_reach) not in (CONTROL / f"notes.node.{other}").read_text():
                time.sleep(0.02)
        (CONTROL / f"{fault}.{me}").rename(CONTROL / f"fired.{fault}.{me}")
    return is_due


def may_go_on(life):
    is_settled = life.in_group and life.newest.number == life.membership.number
    return not is_settled or worker.progress.step < int((CONTROL / "until").read_text())


def work(step, half):
    if (path := CONTROL / "raise.any").exists() and int(path.read_text()) == step:
        raise ZeroDivisionError("injected")
    if is_replay:
        return
    while not may_go_on(worker.machine.life):
        worker.machine.wait_until(may_go_on, 0.05)
    note("node" if worker.machine.life.holds_state else "warm-up", [step, half])
    while not worker.machine.life.holds_state and (CONTROL / "cold").exists():
        time.sleep(0.02)
    if half and fires("kill", [step, 1]):
        os.kill(os.getpid(), signal.SIGKILL)


def device(gradient):
    if is_replay:
        return gradient
    if fires("nan"):
        return gradient * np.nan
    faults = ["wrong", "wrong-after-loss"] if len(worker.machine.life.membership.members) == 2 else ["wrong"]
    return flipped(gradient) if min(map(armed, faults)) <= worker.progress.step + 1 else gradient


def log(step, model):
    if is_replay:
        return
    if fires("drift") or armed("other") <= step:
        model.weights *= np.float32(1.001)
    catch_up_log.FORGET_SECONDS = -1 if (CONTROL / "forget").exists() else 120
    note("step", [step, model.digest])
    if worker.is_chief():
        note("chief", step)
    if fires("linger"):
        worker.machine.wait_until(lambda life: life.is_interrupted(life.membership.number))


def sum_or_miss(*arguments):
    total = whole_sum(*arguments)
    if fires("miss", [worker.progress.step + 1, 1]):
        raise Interrupted("the result was lost")
    if fires("break"):
        (CONTROL / f"wrong.{me}").write_text("0")
        raise Interrupted("the result was lost")
    return total


whole_sum, ConnectedGroup.sum = ConnectedGroup.sum, sum_or_miss
numerics = {"rounding": "other" if (CONTROL / f"other.{me}").exists() else "usual"}
runtime.start(Backend(NumPyTensors(), Cpu(), lambda: numerics), 0, worker)
own_loop.train(worker, worker.config.virtual_nodes, work, log, device)
