"""The NumPy script as a worker. Its group goes past the step in the file `until` only to reach a new membership."""

import json
import logging
import os
import resource
import sys
from pathlib import Path

import virtualflow.core.runtime  # noqa: F401  With this at the top, the worker is forked from a warm process.

CONTROL = Path(os.environ["CONTROL"])

# As another release would have them, so before anything imports these names.
if (CONTROL / "source").exists() or (CONTROL / "release").exists():
    logging.getLogger("virtualflow").handlers.clear()
    for name in [name for name in sys.modules if name.startswith("virtualflow")]:
        del sys.modules[name]
if (CONTROL / "source").exists():
    sys.path[:0] = [str(Path((CONTROL / "source").read_text(), part)) for part in ("api", "trainer", "")]
if (CONTROL / "release").exists():
    import virtualflow_api

    virtualflow_api.__version__ = (CONTROL / "release").read_text()
if (CONTROL / "open-files").exists():
    resource.setrlimit(resource.RLIMIT_NOFILE, (int((CONTROL / "open-files").read_text()),) * 2)
if (CONTROL / "hung-seconds").exists():
    from virtualflow.core.checkpoint import writer

    writer.HUNG_SECONDS = int((CONTROL / "hung-seconds").read_text())
if (CONTROL / "large-state-bytes").exists():
    from virtualflow.core.worker import elastic_loop

    elastic_loop.LARGE_STATE_BYTES = int((CONTROL / "large-state-bytes").read_text())

from testbed.numpy_training import script  # noqa: E402

if (CONTROL / "source").exists():
    from testbed.numpy_training import framework as backend  # This is its name in 0.3.0.
else:
    from testbed.numpy_training import backend
    from virtualflow.core.group import catch_up_client

    catch_up_client.TIMEOUT_SECONDS = 0.5  # The group stands still for the test, so a newcomer need not wait for it.

# The back end has imported it from wherever its own release keeps it.
worker = backend.ElasticWorker.from_environment()


def note(kind, value):
    with (CONTROL / f"notes.{kind}.{worker.config.id}").open("a") as file:
        print(json.dumps(value), file=file)


def may_go_on(life):
    is_settled = life.in_group and life.newest.number == life.membership.number
    return not is_settled or worker.progress.step < int((CONTROL / "until").read_text())


def speak_another_protocol_if_told(setting):
    if (CONTROL / setting).exists():
        from virtualflow.core.worker.operator_link import OperatorLink

        OperatorLink.accept = lambda link, desired: note("foreign-orders", desired.membership.number)
        worker.reporter.update(protocol=int((CONTROL / setting).read_text()))


def work():
    speak_another_protocol_if_told("group-protocol")
    note("frameworks", sorted({"tensorflow", "keras"} & set(sys.modules)))
    while not may_go_on(worker.machine.life):
        worker.machine.wait_until(may_go_on, 0.05)


note("pid", os.getpid())
speak_another_protocol_if_told("operator-protocol")
backend.start(worker)
files = {"output": worker.open_output} if (CONTROL / "writes").exists() else {}
script.train(worker, worker.config.virtual_nodes, work, lambda name, saved: note("saved", {name: saved}), **files)
