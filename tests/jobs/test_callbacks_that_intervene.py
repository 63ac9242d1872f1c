"""Callbacks that end a fit with an error, or compile again, work in a job of real processes."""

import json
import sys
from pathlib import Path

import pytest

from testbed import processes
from testbed.local_job import wait_for

SCRIPT = Path(__file__).with_name("search_script.py")


@pytest.mark.slow
def test_a_search_that_prunes_and_unfreezes_keeps_its_bits_through_a_kill_and_a_join(local_job, tmp_path):
    job = local_job(script=SCRIPT, virtual_nodes=2)
    (job.control / "kill").touch()
    job.start(2)
    processes.run([sys.executable, SCRIPT], cwd=tmp_path, check=True)
    wait_for((job.control / "killed").exists, "the chief to kill itself")
    job.wait(lambda status: status.replicas == 2 and 2 in status.membership.member_ids, "a newcomer")
    assert job.finish().step == 4 + 160 + 4

    expected = json.loads((tmp_path / "results").read_text())
    assert json.loads((job.control / "results").read_text()) == expected
    assert (expected[0], expected[3]) == ("pruned 0", "pruned 2")
    assert "the script's code has raised an error" in job.logs()
