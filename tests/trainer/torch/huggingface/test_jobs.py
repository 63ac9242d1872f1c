"""`vf.Trainer` in real processes."""

import json
import os
import re
import sys
from pathlib import Path

import pytest
from safetensors import safe_open

from testbed import processes

ROOT = Path(__file__).parents[4]
PATH = {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}
FROZEN_BYTES = 4 * 4096 * 32
"""The size of the script's frozen embedding alone."""

pytestmark = pytest.mark.slow


def run_plainly(folder, *command):
    done = processes.run([sys.executable, *command], cwd=folder, env=os.environ | PATH)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_lora_keeps_its_bits_logs_and_callbacks_through_a_resize_and_a_kill(local_job, tmp_path):
    script = Path(__file__).with_name("trainer_script.py")
    job = local_job(script=script, virtual_nodes=4, env=PATH).start(1)
    job.wait(lambda status: status.step > 10, "the best checkpoint, and a worse one")
    assert job.status.total_steps == 120
    job.scale(2)
    job.wait_training(2)
    job.arm("exchange", first := job.chief)
    assert job.wait_fired("exchange") == first
    job.scale(1)
    job.wait_training(1, without=[first])
    status = job.finish()

    run_plainly(tmp_path, script)
    ours, plain = (json.loads((each / "output/result.json").read_text()) for each in (job.folder.path, tmp_path))
    assert ours == plain and (status.digest, status.step, plain["steps"]) == (plain["digest"], 60, 60)
    assert [path.name for path in (job.folder.path / "output").glob("checkpoint-*")] == ["checkpoint-5"]
    assert 0 < max(size for sizes in job.notes("copy").values() for size in sizes) < FROZEN_BYTES / 2


def test_the_example_teaches_a_real_model(tmp_path):
    printed = run_plainly(tmp_path, ROOT / "examples/torch-lora/train.py", "--sentences", "17", "--epochs", "2")
    first, second = map(float, re.findall(r"'eval_loss': '([\d.]+)'", printed))
    assert second < first < 6 and "An exception is raised" in printed
    with safe_open(tmp_path / "output/adapter/adapter_model.safetensors", "pt") as adapter:
        assert len(adapter.keys()) == 12
