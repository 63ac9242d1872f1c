import json
import sys
from pathlib import Path

import pytest

from testbed import processes
from testbed.local_job import wait_for

SCRIPT = Path(__file__).with_name("backbone_script.py")
STEPS_PER_EPOCH = 4
FROZEN_BYTES, TRAINED_BYTES = 4 * 2048 * 2048, 3 * 4 * 2049 * 1400

pytestmark = pytest.mark.slow


def test_newcomers_catch_up_or_fall_back_and_frozen_weights_are_stored_once(local_job):
    job = local_job(script=SCRIPT, virtual_nodes=3, checkpoint={"claimName": "local", "everySeconds": 3}).start(1)
    job.wait_training(1, steps=STEPS_PER_EPOCH + 1)

    def hold_with_its_copy(worker, replicas):
        """Until `wait_fired`."""
        job.arm("copy", worker, "hold")
        job.folder.store.patch(replicas=replicas)
        wait_for((job.control / f"fired.copy.{worker}").exists, "the copy")

    hold_with_its_copy(1, replicas=2)
    job.wait_training(1, steps=STEPS_PER_EPOCH + 1)
    job.wait_fired("copy")
    job.wait_training(2)
    assert "caught up with the group" in job.log(1)
    [received] = job.notes("copy")[1]
    assert TRAINED_BYTES + FROZEN_BYTES < received < 1.02 * (TRAINED_BYTES + FROZEN_BYTES)

    hold_with_its_copy(2, replicas=3)
    job.wait_training(2, steps=30)
    job.wait_fired("copy")
    job.wait_training(3)
    assert "it has fallen too far behind" in job.log(2)

    job.folder.store.patch(replicas=1)
    job.wait_training(1)
    hold_with_its_copy(3, replicas=2)
    job.kill(only := job.chief)
    job.wait_fired("copy")
    job.wait_training(2, without=[only])
    assert "no longer following" in job.log(3) and "resuming from" in job.log(3)
    status = job.finish()

    command = [sys.executable, SCRIPT, str(status.step // STEPS_PER_EPOCH)]
    plain = processes.run(command, cwd=job.path)
    assert plain.returncode == 0, plain.stderr
    result = json.loads((job.path / "notes.result.0").read_text())
    assert list(job.notes("result").values()) == [[result]] * 2

    checkpoints = job.folder.path / "checkpoints"
    assert len(list(checkpoints.glob("frozen/*"))) in (2, 3)  # A callback soon changes the third.
    assert all(path.stat().st_size < 1.02 * (TRAINED_BYTES + FROZEN_BYTES) for path in checkpoints.glob("*.vfckpt"))
