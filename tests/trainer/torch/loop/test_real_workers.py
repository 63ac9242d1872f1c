import json
import os
from pathlib import Path

import pytest

from tests.harness.manual import ROOT
from tests.trainer.torch.loop import stopping_script

ENVIRONMENT = {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}


@pytest.mark.slow
def test_a_newcomer_passes_a_caught_error_and_finishes_a_loop_that_stops_early(local_job, tmp_path, monkeypatch):
    job = local_job(script=Path(stopping_script.__file__), virtual_nodes=4, env=ENVIRONMENT).start(1)
    job.wait(lambda status: status.step > 30, "the second loop")
    first = job.chief
    job.scale(2)
    job.wait_training(2)
    job.kill(first)
    job.scale(1)
    job.wait_training(1, without=[first])
    status = job.finish()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(stopping_script.faults, "install", lambda: None)
    stopping_script.main()
    expected = json.loads((tmp_path / "output/result.json").read_text())
    assert json.loads((job.folder.path / "output/result.json").read_text()) == expected
    assert [status.digest, status.step, 13] == expected[:3]


@pytest.mark.slow
@pytest.mark.parametrize("loop", ["pass", "epochs"])
def test_a_break_on_the_chief_alone_fails_the_job_and_says_why(local_job, loop):
    job = local_job(script=Path(__file__).with_name("disagreeing_script.py"), arguments=[loop], virtual_nodes=2)
    message = job.start(2, slow=False).finish(code=1).condition("Failed").message
    assert "at different places in the script's loop" in message and "not by a clock" in message


@pytest.mark.slow
def test_an_error_that_one_worker_catches_fails_the_job_and_says_why(local_job):
    job = local_job(script=Path(__file__).with_name("disagreeing_script.py"), arguments=["error"], virtual_nodes=2)
    assert "The loop has caught KeyError(1)" in job.start(2, slow=False).finish(code=1).condition("Failed").message
