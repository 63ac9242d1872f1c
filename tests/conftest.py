import contextlib
import gc
import importlib.util
import os
import runpy
import signal
import sys

import pytest

from testbed.local_job import STARTUP, LocalJob, python_path
from testbed.startup import shared_starts

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The same results on any machine. The tests of GPUs bring their own.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads spin, and the tests fill the cores without them.
os.environ["VIRTUALFLOW_TRACEBACK_FILTERING"] = "off"  # A test that fails should show our frames.
os.environ["PYTHONPATH"] = python_path(STARTUP.parent)
runpy.run_path(str(STARTUP))
# Else each of hundreds of processes would compile what it imports.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# A shell starts a background command with SIGINT ignored, and the tests' processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest_plugins = ["tests.harness.storage"]
if importlib.util.find_spec("tensorflow"):
    pytest_plugins.append("tests.harness.cpu_devices")
    collect_ignore = ["trainer/torch"]  # A process has one back end. The Makefile runs these in .venv-torch.


def pytest_configure(config):
    if shared_starts.VARIABLE not in os.environ:  # xdist's workers use their controller's.
        config.add_cleanup((stack := contextlib.ExitStack()).close)
        stack.enter_context(shared_starts.offered())
    shared_starts.install()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    return refuse_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return refuse_skip((yield))


def refuse_skip(report):
    if report.skipped and os.environ.get("VIRTUALFLOW_TEST_NO_SKIPS") and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"VIRTUALFLOW_TEST_NO_SKIPS forbids this skip: {report.longrepr}"
    return report


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """TensorFlow keeps much of each trace for good. Scanning all that would make later tests several times slower."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture
def local_job(tmp_path):
    """Makes jobs of real processes, and kills what is left of them afterwards."""
    jobs = []

    def make(name="job", **settings):
        jobs.append(LocalJob(tmp_path / name, **settings))
        return jobs[-1]

    yield make
    for job in jobs:
        job.destroy()
        print(job.logs())
