import shutil
import subprocess
from datetime import UTC, datetime, timedelta

import pytest
from prometheus_client import generate_latest

from tests.operator.kube.builders import job
from virtualflow_api.history import Mark
from virtualflow_api.pool import Pool
from virtualflow_api.status import JobStatus
from virtualflow_operator.kube.metrics import series


def registry():
    training, done = job(checkpoint={"uri": "/x"}), job()
    saved = datetime.now(UTC) - timedelta(hours=1)
    training.status = JobStatus(phase="Running", replicas=3, step=7, total_steps=9, checkpoint_time=saved)
    done.metadata.name, done.status = "done", JobStatus(phase="Failed", step=1)
    pools = [{"metadata": {"name": "gpus"}, "status": {"capacity": 8, "used": 5}}, {"metadata": {"name": "new"}}]
    return series.build_registry(
        series.StateCollector(lambda: [training, done], lambda: map(Pool.model_validate, pools))
    )


def test_jobs_and_pools_are_told_and_a_finished_job_is_only_counted():
    value, names = registry().get_sample_value, {"namespace": "team", "name": "fashion"}
    assert [value("virtualflow_jobs", {"namespace": "team", "phase": p}) for p in ("Failed", "Pending")] == [1, 0]
    assert (value("virtualflow_job_workers", names), value("virtualflow_job_steps", names)) == (3, 7)
    assert 3600 <= value("virtualflow_job_checkpoint_age_seconds", names) < 4000
    assert value("virtualflow_job_steps", names | {"name": "done"}) is None
    assert value("virtualflow_pool_units", {"pool": "gpus", "state": "used"}) == 5


def test_pauses_and_failures_are_counted():
    def totals():
        names = ("resize_pause_seconds_sum", "worker_failures_total")
        return [registry().get_sample_value(f"virtualflow_{name}") for name in names]

    before = totals()
    series.count([Mark(kind="resize", step=1, time=0, pause_seconds=0.5), Mark(kind="crash", step=1, time=0)])
    assert totals() == [before[0] + 0.5, before[1] + 1]


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool on PATH")
def test_promtool_finds_no_fault():
    done = subprocess.run(["promtool", "check", "metrics"], input=generate_latest(registry()), capture_output=True)
    assert done.returncode == 0, done.stderr
