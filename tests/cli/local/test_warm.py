"""A worker that is forked from a warm process cannot be told from one that has started cold."""

import asyncio
import os
import signal
import subprocess
import sys

import psutil
import pytest

from testbed.local_job import is_running, wait_for
from testbed.startup import shared_starts
from virtualflow_cli.local.warm import client

LIBRARY = """
import os, sys
IMPORTER, SETTING = os.getpid(), os.environ.get("SETTING")
COPIES = dict(os.environ), os.environ.copy()
os.environ["FROM_THE_LIBRARY"] = "1"
print("the library has loaded", file=sys.stderr)
"""
TOP = "import os, sys, virtualflow\n"
REPORT = """
import atexit, signal
open("importer", "w").write("warm" if library.IMPORTER != os.getpid() else "cold")
atexit.register(print, "at exit")
print(library.SETTING, sorted(os.environ.items()), sys.argv, sys.orig_argv, sys.path, sys.flags, os.getcwd())
print(sorted(globals()), __file__, __name__, __package__, vars(sys.modules["__main__"]) is globals())
print(os.getsid(0) == os.getpid(), sorted(os.listdir("/proc/self/fd")), repr(sys.stdin.read()))
print([signal.getsignal(number) for number in (2, 15, 17)], signal.pthread_sigmask(signal.SIG_BLOCK, []))
"""


class Starts:
    """Runs commands in a folder of scripts, beside which some libraries are installed."""

    def __init__(self, folder):
        self.folder, self.warm = folder, client.WarmStarts()
        self.env = os.environ | {"PYTHONPATH": str(folder / "site-packages"), "PYTHONUNBUFFERED": "1"}
        self.write({"site-packages/library.py": LIBRARY})

    def write(self, files):
        for name, text in files.items():
            (self.folder / name).parent.mkdir(exist_ok=True)
            (self.folder / name).write_text(text)

    def start(self, *words, cold=False, **env):
        command, env = [sys.executable, *words], self.env | env
        fork = None if cold else asyncio.run(self.warm.prepare(command, str(self.folder), env))
        with open(os.devnull) as nothing, (self.folder / "log").open("w") as log:
            return (fork and fork([nothing.fileno(), log.fileno(), log.fileno()])) or subprocess.Popen(
                command, cwd=self.folder, env=env, stdin=nothing, stdout=log, stderr=log, start_new_session=True
            )

    def run(self, *words, **options):
        return self.start(*words, **options).wait(60), (self.folder / "log").read_text()

    def compare(self, *words, **env):
        """Checks that a start does what a cold one does, and returns whether the library was imported ahead."""
        assert self.run(*words, cold=True, **env) == self.run(*words, **env)
        return (self.folder / "importer").read_text() == "warm"


@pytest.fixture
def starts(tmp_path, monkeypatch):
    monkeypatch.delenv(shared_starts.VARIABLE)
    yield (made := Starts(tmp_path))
    made.warm.close()


def test_a_fork_sees_prints_and_ends_as_a_cold_start_does(starts):
    script = f"{TOP}os.environ['SETTING'] = 'early'\nimport library\n{REPORT}"
    for ending in ("", "sys.exit(3)", "1 / 0", "raise KeyboardInterrupt", "os.kill(os.getpid(), 9)"):
        starts.write({"train.py": script + ending})
        assert starts.compare("-O", "train.py", "--flag", "\udcff")
    starts.write({"own/__init__.py": "", "own/__main__.py": f"{TOP}from . import part\nimport library\n{REPORT}1 / 0"})
    starts.write({"own/part.py": "import time, library\nSTART = time.time()\ndef f(x=1): return open(x)"})
    assert starts.compare("-m", "own", "word")


@pytest.mark.parametrize(
    ("before", "files"),
    [
        ("os.environ['SETTING'] = str(len(sys.argv))", {}),
        ("import settings", {"settings.py": "import os\nif True: os.environ['SETTING'] = 'own'"}),
        ("sys.path.insert(0, 'other')", {"other/library.py": LIBRARY + "SETTING = 'other'"}),
        ("", {"library.py": LIBRARY + "SETTING = 'shadow'"}),
        ("import uses", {"site-packages/uses.py": "import library", "library.py": LIBRARY + "SETTING = 'shadow'"}),
        ("import bad", {"site-packages/bad.py": "import _thread, time\n_thread.start_new_thread(time.sleep, (9,))"}),
        ("import bad", {"site-packages/bad.py": "file = open(__file__)"}),
        ("import bad", {"site-packages/bad.py": "import tempfile\nfolder = tempfile.TemporaryDirectory()"}),
        ("", {"site-packages/sitecustomize.py": "import os\nos.environ['SETTING'] = os.environ.get('A', 'own')"}),
        ("os.environ['FROM_THE_LIBRARY'] = '0'", {}),
    ],
)
def test_nothing_is_imported_ahead_of_what_might_change_it_or_spoil_a_fork(starts, before, files):
    starts.write({"train.py": f"{TOP}{before}\nimport library\n{REPORT}", **files})
    assert not starts.compare("train.py")


def test_a_worker_starts_cold_if_it_differs_in_a_variable_that_an_import_has_read(starts):
    starts.write({"train.py": f"{TOP}import library\n{REPORT}"})
    assert starts.compare("train.py", CUDA_VISIBLE_DEVICES="0") and starts.compare("train.py", CUDA_VISIBLE_DEVICES="1")
    assert not starts.compare("train.py", SETTING="own")
    assert not starts.compare("train.py", **{client.COLD_START_VARIABLE: "1"})


def test_forks_draw_their_own_random_numbers(starts):
    starts.write({"train.py": f"{TOP}import random, numpy.random\nprint(random.random(), numpy.random.rand())"})
    assert len({word for _ in range(2) for word in starts.run("train.py")[1].split()}) == 4


def test_a_fork_notices_data_that_has_changed_since_the_imports_and_finds_only_the_scripts_frames(starts):
    script = """
import traceback, virtualflow.core.data.checksums as checksums, virtualflow.core.own_code as own_code, library
print([each.name for each in traceback.extract_stack() if own_code.is_own_file(each.filename)])
print(checksums.checksum_of_files([b"data"]))
open("importer", "w").write("warm" if library.IMPORTER != os.getpid() else "cold")
"""
    starts.write({"train.py": TOP + script})
    starts.run("train.py")
    starts.write({"data": "corrected"})
    assert starts.compare("train.py")


def test_a_worker_outlives_its_warm_process_and_the_next_gets_a_new_one(starts):
    starts.write({"train.py": f"{TOP}import library\n{REPORT}if sys.argv[1:]: signal.pause()"})
    worker = starts.start("train.py", "wait")
    try:
        psutil.Process(worker.pid).parent().kill()
        wait_for(lambda: worker.poll() is None and worker.is_orphan, "the loss to be noticed")
        assert is_running(worker.pid)
    finally:
        os.kill(worker.pid, signal.SIGKILL)
    assert starts.compare("train.py")


@pytest.mark.parametrize(
    ("rest", "is_imported"),
    [
        ("folder = os.environ['A'] if 'A' in os.environ else os.environ.get('B')", True),
        ("os.environ.update(A='1')", False),
        ("def later():\n    import settings", False),
    ],
)
def test_the_back_end_is_imported_ahead_only_if_no_later_code_may_change_its_settings(starts, rest, is_imported):
    starts.write({"site-packages/keras.py": "", "settings.py": "from os import environ"})
    starts.write({"train.py": f"{TOP}import keras\nvirtualflow.init()\n{rest}"})
    _, steps = client.plan([sys.executable, "train.py"], str(starts.folder), starts.env)
    assert ("import virtualflow.backends.tensorflow.public" in steps) == is_imported
