"""Jobs whose scripts train several models, one after the other."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from testbed import processes

SCRIPT = Path(__file__).with_name("folds_script.py")
STATE_BYTES = 3 * 4 * 101 * 400


@pytest.mark.slow
def test_checkpoints_and_joining_follow_the_models_that_the_script_still_holds(local_job, tmp_path):
    (tmp_path / "plain").mkdir()
    (helper := tmp_path / "folds_helper.py").write_text("RATE = 0.01")
    environment = os.environ | {
        "CONTROL": str(tmp_path / "plain"),
        "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]),
    }
    processes.run([sys.executable, SCRIPT], env=environment, check=True)
    expected = json.loads((tmp_path / "plain/notes.result.0").read_text())

    job = local_job(script=SCRIPT, virtual_nodes=2, env={"PYTHONPATH": environment["PYTHONPATH"]})
    job.tell("die", "")
    job.start(1).finish()

    assert (job.control / "died").exists()
    assert job.notes("result") == {1: [expected]}
    # Folds 0 and 1 are the first call and the model that is kept. The last two were not known to be done with.
    assert {2, 3}.isdisjoint(job.notes("trace")[1]) and {2, 3} <= set(job.notes("trace")[0])
    newest = max((job.folder.path / "checkpoints").iterdir())
    assert newest.stat().st_size < 3.6 * STATE_BYTES
    [(first, empty)], [(second, _)] = job.notes("scratch")[0], job.notes("scratch")[1]
    assert first != second and empty == [] and not Path(first).exists() and not Path(second).exists()

    helper.write_text("RATE = 0.01  # Edited.")
    assert "in: module folds_helper" in job.start(1).finish(code=1).condition("Failed").message


@pytest.mark.slow
def test_a_later_job_trains_the_last_model_on_scores_it_again_and_needs_no_file_of_the_first(local_job, tmp_path):
    script, storage = SCRIPT.with_name("longer_script.py"), tmp_path / "storage"
    plain = processes.run([sys.executable, script, "3", "0.01"], check=True)
    settings = {"script": script, "virtual_nodes": 2, "checkpoint": {"uri": storage.as_uri(), "resume": "Always"}}
    local_job(arguments=[1, 0.01], **settings).start(1).finish()
    [archive] = storage.rglob("calls")

    later = local_job("later", arguments=[3, 0.01], **settings)
    assert later.start(1).finish().step == 10
    assert plain.stdout.strip() in later.log(0) and "no further step" not in later.log(0)

    shutil.rmtree(archive.parent)
    later.command[-2] = "03"
    assert later.start(1).finish().step == 10
    assert plain.stdout.strip() in later.log(1) and "takes no further step" in later.log(1)

    later.command[-1] = "0.5"
    refusal = later.start(1).finish(code=1).condition("Failed")
    assert refusal.reason == "CheckpointMismatch" and "vf call 7" in refusal.message
    assert "learning rate. That could have no effect" in refusal.message
