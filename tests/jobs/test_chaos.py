import pytest

from benchmarks import chaos
from testbed.local_job import NUMPY_SCRIPT
from testbed.reference import plain_digest
from tests.harness.sampling import sweep


@pytest.mark.parametrize("seed", sweep(3, quick=[], slow=[1]))
def test_a_slice_of_the_chaos_run_ends_with_the_undisturbed_digest(tmp_path, seed):
    job = chaos.make_job(tmp_path, NUMPY_SCRIPT)
    try:
        findings = chaos.run(job, events=6, seed=seed)
    finally:
        job.destroy()
        print(job.logs())

    assert findings.events.total() == 6
    assert findings.digest == plain_digest(findings.steps, script=NUMPY_SCRIPT)
