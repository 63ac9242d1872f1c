"""Workers that disagree end the job with an error that says what to do."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).with_name("mismatch_script.py")


def test_workers_whose_data_differ_after_the_first_batch_are_told_the_cure(local_job):
    job = local_job(script=SCRIPT, arguments=["data"], virtual_nodes=2).start(2)

    failed = job.wait_condition("Failed")
    assert failed.reason == "DataMismatch" and "data differ at step" in failed.message
    assert "seed every shuffle" in failed.message


def test_a_call_that_only_the_chief_makes_is_an_error_and_not_a_hang(local_job):
    job = local_job(script=SCRIPT, arguments=["calls"], virtual_nodes=2).start(2)
    job.wait_training(2)

    failed = job.finish(code=1).condition("Failed")
    assert failed.reason == "CallMismatch" and "if vf.is_chief()" in failed.message
