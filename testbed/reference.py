"""The digests that the test script has under plain `python train.py`."""

import subprocess
import sys
import tempfile

from testbed.local_job import SCRIPT

STEPS_PER_EPOCH = 6
_runs = {}


def _plain_run(epochs, virtual_nodes):
    """Each epoch's digest and loss."""
    if len(_runs.get(virtual_nodes, ())) < epochs:
        command = [sys.executable, SCRIPT, f"--epochs={epochs + 100}", f"--virtual-nodes={virtual_nodes}"]
        with tempfile.TemporaryDirectory() as folder:
            run = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert run.returncode == 0, run.stderr
        _runs[virtual_nodes] = [line.split() for line in run.stdout.splitlines()]
    return _runs[virtual_nodes]


def plain_digest(step, virtual_nodes=8):
    epochs, rest = divmod(step, STEPS_PER_EPOCH)
    assert epochs and not rest
    return _plain_run(epochs, virtual_nodes)[epochs - 1][0]


def plain_losses():
    return [float(loss) for _, loss in _plain_run(2, 8)]


def assert_undisturbed(status, virtual_nodes=8):
    assert status.digest == plain_digest(status.step, virtual_nodes), f"the digests differ at step {status.step}"
