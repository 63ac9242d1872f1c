"""The digests that a test script has under plain `python SCRIPT`. Each is computed once and kept."""

import sys
import tempfile

from testbed import processes
from testbed.local_job import SCRIPT

STEPS_PER_EPOCH = 6
_runs = {}


def _plain_run(script, epochs, virtual_nodes):
    """Returns the digest and the loss after each of at least so many epochs."""
    if len(_runs.get(key := (script, virtual_nodes), ())) < epochs:
        command = [sys.executable, script, f"--epochs={epochs + 30}", f"--virtual-nodes={virtual_nodes}"]
        with tempfile.TemporaryDirectory() as folder:
            run = processes.run(command, cwd=folder, check=True)
        _runs[key] = [line.split() for line in run.stdout.splitlines()]
    return _runs[key]


def plain_digest(step, virtual_nodes=8, script=SCRIPT):
    epochs, rest = divmod(step, STEPS_PER_EPOCH)
    assert epochs and not rest
    return _plain_run(script, epochs, virtual_nodes)[epochs - 1][0]


def plain_losses():
    return [float(loss) for _, loss in _plain_run(SCRIPT, 2, 8)]


def finish_undisturbed(job):
    """Lets the job end, checks that it has the digest of its script run alone, and returns its status."""
    status = job.finish()
    plain = plain_digest(status.step, job.spec["virtualNodes"], job.script)
    assert status.digest == plain, f"the digests differ at step {status.step}"
    return status
