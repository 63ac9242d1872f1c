import importlib.util
import os
import subprocess
import sys
from collections import Counter

import pytest

from benchmarks.gpu_counts import ROOT, STAND_IN, read_counts
from testbed.local_job import python_path


class StandIn:
    def __init__(self, folder):
        self.folder = folder

    def launcher(self, gpus, **env):
        """Words to put before a command."""
        flags = ["--python", sys.executable, "--gpus", str(gpus), "--counts", str(self.folder)]
        settings = {"GPU_STAND_IN_NCCL_FOLDER": self.folder, "PYTHONPATH": python_path(ROOT)} | env
        return [str(STAND_IN), "run", *flags, "env", *(f"{name}={value}" for name, value in settings.items())]

    def python(self, gpus, *words, **env):
        command = [*self.launcher(gpus, **env), sys.executable, *map(str, words)]
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True, timeout=400)

    def counts(self, pid):
        path = self.folder / f"{pid}.txt"
        return read_counts(path) if path.exists() else Counter()


@pytest.fixture(scope="session")
def libraries():
    """The folder of the stand-in's build."""
    if not importlib.util.find_spec("nvidia"):
        pytest.skip("needs TensorFlow's CUDA build: run `make test-gpu`")
    return os.fsdecode(subprocess.check_output([STAND_IN, "build", "--python", sys.executable]).strip())


@pytest.fixture(scope="session", autouse=True)
def compiled_once(tmp_path_factory):
    """The first process to need a program compiles it. Further GPUs, workers and tests load it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TF_XLA_FLAGS", f"--tf_xla_persistent_cache_directory={tmp_path_factory.mktemp('xla')}")
        yield


@pytest.fixture
def stand_in(libraries, tmp_path):
    (tmp_path / "stand-in").mkdir()
    return StandIn(tmp_path / "stand-in")


@pytest.fixture
def gpu_job(local_job, stand_in):
    def make(gpus, env=None, **settings):
        return local_job(engine="tensorflow", launcher=stand_in.launcher(gpus, **(env or {})), **settings)

    return make
