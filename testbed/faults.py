"""Faults that a worker injects into itself at chosen points, when a test has armed them."""

import contextlib
import json
import os
import signal
import time
from pathlib import Path

from virtualflow.core import codec, runtime
from virtualflow.core.call import Call
from virtualflow.core.checkpoint import format
from virtualflow.core.comm.flow import Flow, PairFlow
from virtualflow.core.comm.mesh import Mesh
from virtualflow.core.group.connected_group import ConnectedGroup
from virtualflow.core.task import Interrupted

CONTROL = Path(os.environ.get("CONTROL", "."))


def me():
    worker = runtime.current().worker
    return worker.config.id if worker else 0


def is_following():
    worker = runtime.current().worker
    return bool(worker) and not worker.machine.life.in_group


def note(kind, value):
    with (CONTROL / f"notes.{kind}.{me()}").open("a") as file:
        print(json.dumps(value), file=file)


def reach(point):
    for name in (f"{point}.{me()}", f"{point}.any"):
        with contextlib.suppress(FileNotFoundError):
            action = (CONTROL / name).read_text()
            (CONTROL / name).rename(CONTROL / f"fired.{point}.{me()}")
            if action == "raise":
                raise ZeroDivisionError("injected")
            if action == "hang":
                time.sleep(3600)
            if action == "dawdle":
                return time.sleep(6)
            if action == "hold":
                while (CONTROL / f"fired.{point}.{me()}").exists():
                    time.sleep(0.05)
                return None
            if action == "miss":
                return _miss_the_result()
            os.kill(os.getpid(), signal.SIGKILL)


def _miss_the_result():
    """Acts as if the last chunk had reached everyone but this worker before a peer died."""
    machine = runtime.current().worker.machine
    number = machine.life.newest.number
    machine.wait_until(lambda life: life.is_interrupted(number))
    raise Interrupted


def _after(owner, name, point, when=lambda result: True):
    original = getattr(owner, name)

    def wrapper(*arguments, **keywords):
        result = original(*arguments, **keywords)
        if when(result):
            reach(point)
        return result

    setattr(owner, name, wrapper)


def wait_as_told():
    """Sleeps for as long as the test has asked a virtual node to take on this worker."""
    path = CONTROL / f"delay.{me()}"
    time.sleep(float(path.read_text()) if path.exists() else 0.05)


def install():
    _after(Flow, "receive", "exchange")  # With one piece received, and more to send or to come.
    _after(PairFlow, "add", "exchange")
    _after(Mesh, "form", "barrier")
    _after(ConnectedGroup, "sum", "summed", when=lambda total: total.sums[0].shape[0] > 1000)  # Gradients, not a vote.
    _after(Call, "load", "copy")
    load, write = Call.load, format.write

    def note_and_load(call, state):
        note("copy", sum(map(len, codec.to_frames(state.to_tree()))))
        return load(call, state)

    def write_after_a_start(file, tree):
        if isinstance(tree, dict) and "journal" in tree and (CONTROL / f"checkpoint.{me()}").exists():
            file.write(b"PK half a checkpoint")
            file.flush()
            reach("checkpoint")
        write(file, tree)

    Call.load, format.write = note_and_load, write_after_a_start
