"""A worker with NumPy as its framework, which misbehaves as $AWKWARD says."""

import ctypes
import json
import os
import shutil
import time
from pathlib import Path

import fsspec
import zmq
from fsspec.implementations.local import LocalFileSystem

from testbed.numpy_training import backend
from testbed.numpy_training.tasks import Fit, LinearModel
from virtualflow.core.group import peer_poll
from virtualflow.core.worker.worker import ElasticWorker
from virtualflow_api.messages import Port

CONTROL, HOW = Path(os.environ["CONTROL"]), os.environ["AWKWARD"]
worker = ElasticWorker.from_environment()
me, model = worker.config.id, LinearModel()


class Remote(LocalFileSystem):
    """A folder that is reached as a URL is, and where a test can put an obstacle in an upload's way."""

    protocol = "remote"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("remote://"))

    def open(self, path, mode="rb", **options):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        if Path(path).is_dir():
            raise PermissionError("access denied")
        return super().open(path, mode, **options)


def note(kind, value=None):
    with (CONTROL / f"notes.{kind}.{me}").open("a") as file:
        print(json.dumps(value), file=file)


def work():
    if HOW == "holds the lock" and worker.progress.step == 2 and not (CONTROL / f"notes.held.{me}").exists():
        note("held")
        ctypes.PyDLL(None).sleep(int(os.environ["SECONDS"]))
    if HOW in ("cut off", "garbled") and (CONTROL / "slow").exists():
        time.sleep(0.02)


def fit(epochs=1):
    worker.run(Fit(model, epochs, 0.1, worker.config.virtual_nodes, work))


if HOW == "cut off" and me == 1:
    peer_poll.ASK_AGAIN_SECONDS = 0.4
    connect = worker.host.sockets.connect
    worker.host.sockets.connect = lambda kind, address, *rest: connect(kind, f"{address}/nowhere", *rest)
fsspec.register_implementation("remote", Remote)
backend.start(worker)

if HOW == "garbled":
    line = worker.host.sockets.connect(zmq.DEALER, worker.config.listen, Port.PEER_RPC)
    for frames in ([b"{not json"], [b"two", b"frames"], [b"[]"]):
        line.send_multipart(frames)
if HOW in ("cut off", "garbled", "slow between calls"):
    for _ in range(10**6):
        fit()
        time.sleep(0.4 if HOW == "slow between calls" else 0)
if HOW == "loses its output":
    output = worker.open_output()
    stored = Path(worker.config.storage.folder.removeprefix("remote://"))
    (stored / "output/blocked").mkdir(parents=True)
    (output / "draft.partial").write_text("kept")
    (output / "blocked").write_text("kept too")
fit(2)
if HOW == "hangs":
    time.sleep(3600)  # Here.
if HOW == "raises SystemExit" and (me, worker.is_chief()) == (1, False):
    note("raised")
    raise SystemExit(1)
if HOW == "raises SystemExit":
    time.sleep(3)
if HOW == "loses its storage":
    time.sleep(1)
    shutil.rmtree(folder := Path(worker.config.storage.folder, "checkpoints"))
    folder.touch()
    fit()
if HOW == "loses its output":
    while (CONTROL / "slow").exists():
        time.sleep(0.05)
