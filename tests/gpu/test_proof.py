"""The check of NCCL in `virtualflow prove`, with this file in the place of its script, which needs PyTorch."""

import os
import sys
import threading
from pathlib import Path

import pytest

from testbed.numpy_training.backend import numpy_backend
from testbed.numpy_training.stand_in_gpu import StandInGpu
from virtualflow_cli.proof import nccl_checks
from virtualflow_cli.proof.processes import Failed, Processes
from virtualflow_cli.proof.results import Machine
from virtualflow_cli.proof.scripts.nccl_rank import Rank

pytestmark = pytest.mark.gpu


@pytest.fixture
def check(libraries, tmp_path, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", libraries)
    monkeypatch.setenv("GPU_STAND_IN_NCCL_FOLDER", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)

    def run(size):
        with Processes(tmp_path / str(size), 120, "0", threading.Event()) as processes:
            [row] = nccl_checks.ranks(processes, Machine("stand-in", ["0"], 8, {}), size, Path(__file__))
        return row

    return run


def test_one_rank_and_two_on_one_gpu_start_exchange_and_abort(check):
    one, two = check(1), check(2)
    assert (one.verdict, two.verdict) == ("passed", "passed")
    assert "known answers came back; aborted; started again" in one.detail
    assert "on one GPU, over sockets" in two.detail and two.detail.count("after its abort") == 2


def test_an_nccl_that_does_not_start_fails_for_one_rank_and_leaves_two_on_one_gpu_not_run(check, monkeypatch):
    monkeypatch.setenv("GPU_STAND_IN_NCCL_UNREACHABLE_WHILE", "/")
    with pytest.raises(Failed, match="cannot reach the other ranks"):
        check(1)
    row = check(2)
    assert row.verdict == "not run" and "cannot reach the other ranks" in row.detail


if __name__ == "__main__":
    Rank(numpy_backend(StandInGpu()), *map(int, sys.argv[2:])).run()
