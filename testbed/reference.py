"""The digests that a test script has under plain `python SCRIPT`. Each is computed once and kept."""

import fcntl
import functools
import hashlib
import os
import sys
import tempfile
from pathlib import Path

from testbed import processes
from testbed.local_job import SCRIPT
from testbed.startup import shared_starts

STEPS_PER_EPOCH = 6


@functools.cache
def _own_folder():
    """Outside a test run there is no folder to share."""
    return tempfile.TemporaryDirectory()


def _plain_run(script, epochs, virtual_nodes):
    """Returns the digest and the loss after each of at least so many epochs. A test run's processes share them."""
    name = f"plain-{hashlib.sha256(str(script).encode()).hexdigest()}-{virtual_nodes}"
    with Path(os.environ.get(shared_starts.VARIABLE) or _own_folder().name, name).open("a+") as kept:
        fcntl.flock(kept, fcntl.LOCK_EX)
        kept.seek(0)
        if len(lines := kept.read().splitlines()) < epochs:
            command = [sys.executable, script, f"--epochs={epochs + 30}", f"--virtual-nodes={virtual_nodes}"]
            with tempfile.TemporaryDirectory() as folder:
                printed = processes.run(command, cwd=folder, check=True).stdout
            kept.truncate(0)
            kept.write(printed)
            lines = printed.splitlines()
    return [line.split() for line in lines]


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
