"""Lets all jobs of a test run share warm processes, which the product keeps only for one job.

The tests' own process starts them, and hands their channels to whoever asks. They end with it. A warm process is shared
by all whose scripts import the same frameworks, and whose environments agree in what native libraries read.
"""

import contextlib
import json
import os
import re
import socket
import tempfile
import threading
from pathlib import Path

from virtualflow_api.messages import CONFIG_VARIABLE
from virtualflow_api.open_files import raise_open_file_limit
from virtualflow_cli.local import pace
from virtualflow_cli.local.warm import client
from virtualflow_cli.local.warm.preamble import Launch, imports_any

VARIABLE = "VIRTUALFLOW_TEST_SHARED_STARTS"
KEPT = 12
"""This many warm processes are kept beyond their jobs."""
READ_AT_IMPORT = re.compile(
    "TF_|KERAS|XLA_|NCCL|OMP_|MKL|OPENBLAS|ONEDNN|DNNL|ATEN|TORCH|PYTORCH|HF_|TRANSFORMERS|FSSPEC"
    "|LD_|MALLOC|GLIBC|PYTHON|LC_|LANG|TZ$|HOME$|TMPDIR$"
)
COMMON_IMPORTS = {
    "(keras|tensorflow)": ["tensorflow", "keras"],
    r"(virtualflow\.)?torch": ["torch", "virtualflow.torch"],
    "transformers": ["transformers.trainer"],
    "keras_hub": ["keras_hub"],
    "virtualflow": ["numpy.random", "virtualflow.core.script_state"],
    r"virtualflow\.backends\.tensorflow": ["virtualflow.backends.tensorflow.public"],
    r"torch\._dynamo": ["torch._dynamo"],
}
plan_for_one_job, start_for_one_job = client.plan, client.start_warm_process


def install():
    client.plan, client.start_warm_process = plan, start_warm_process
    if VARIABLE in os.environ:
        pace.CALM_SLOWDOWN = 1  # Tests follow a job by its status.


def plan(command, directory, environment):
    # The sitecustomize beside this file is no reason to start cold.
    folders = [
        each for each in environment.get("PYTHONPATH", "").split(os.pathsep) if Path(each) != Path(__file__).parent
    ]
    planned = plan_for_one_job(command, directory, {**environment, "PYTHONPATH": os.pathsep.join(folders)})
    if not (planned and is_shared()) or any(step.startswith("environ") for step in planned[1]):
        return planned
    modules = [name for pattern, names in COMMON_IMPORTS.items() if imports_any(planned[1], pattern) for name in names]
    return planned[0], [f"import {name}" for name in modules]


def start_warm_process(launch, steps, directory, environment):
    if not is_shared():
        return start_for_one_job(launch, steps, directory, environment)
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.path.join(os.environ[VARIABLE], "socket"))
        connection.sendall(json.dumps([launch.python, steps, dict(environment)]).encode())
        connection.shutdown(socket.SHUT_WR)
        return client.WarmProcess(socket.socket(fileno=socket.recv_fds(connection, 1, 1)[1][0]))


def is_shared():
    """Returns whether warm processes are on offer, and their forks would inherit what this process's children do."""
    with contextlib.suppress(KeyError, OSError):
        return Path(os.environ[VARIABLE], "inherited").read_text() == inherited()
    return False


def inherited():
    status = re.findall(r"^(?:Umask|Uid|Cpus_allowed|CapEff):.*", Path("/proc/self/status").read_text(), re.MULTILINE)
    spaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("mnt", "net", "pid", "user")]
    return "\n".join([*status, *spaces, Path("/proc/self/limits").read_text()])


@contextlib.contextmanager
def offered():
    """Offers warm processes to this process and all that it starts."""
    raise_open_file_limit()  # As `virtualflow run` does before it starts workers.
    running = {}
    with tempfile.TemporaryDirectory(prefix="warm-", dir="/tmp") as folder, socket.socket(socket.AF_UNIX) as listener:
        Path(folder, "inherited").write_text(inherited())
        listener.bind(os.path.join(folder, "socket"))
        listener.listen()
        threading.Thread(target=_hand_out, args=(listener, folder, running), daemon=True).start()
        os.environ[VARIABLE] = folder
        try:
            yield
        finally:
            del os.environ[VARIABLE]
            for _, process in running.values():
                process.kill()
                process.wait()


def _hand_out(listener, folder, running):
    dropped = []
    while True:
        connection = listener.accept()[0]
        with contextlib.suppress(OSError, ValueError), connection, connection.makefile("rb") as file:
            python, steps, environment = json.load(file)
            read = sorted(item for item in environment.items() if READ_AT_IMPORT.match(item[0]))
            # A job and the plain run that it is compared with get different processes, and so different hash seeds.
            key = json.dumps([python, steps, read, CONFIG_VARIABLE in environment])
            channel, process = running.pop(key, (None, None))
            if not process or process.poll() is not None:
                channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
                with theirs:
                    process = client.WarmProcess.launch(
                        theirs, Launch(python, [""], folder), steps, folder, environment
                    )
            running[key] = channel, process
            socket.send_fds(connection, [b"!"], [channel.fileno()])
        if len(running) > KEPT:
            channel, process = running.pop(next(iter(running)))
            channel.close()  # The process ends when the last job that uses it has.
            dropped = [each for each in [*dropped, process] if each.poll() is None]
