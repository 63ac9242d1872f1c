import json
import os
import signal

import psutil
import pytest

from testbed.local_job import NUMPY_SCRIPT, SCRIPT, is_running, virtualflow, wait_for
from testbed.reference import finish_undisturbed


@pytest.mark.parametrize(
    ("script", "virtual_nodes", "shares"),
    [
        pytest.param(NUMPY_SCRIPT, 6, [2, 1, 1, 1, 1], id="numpy"),
        pytest.param(SCRIPT, 8, [2, 2, 2, 1, 1], id="keras", marks=pytest.mark.slow),
    ],
)
def test_resizes_leave_the_weights_of_plain_python(local_job, script, virtual_nodes, shares):
    arguments = ["--virtual-nodes", virtual_nodes]
    job = local_job(script=script, arguments=arguments, virtual_nodes=virtual_nodes).start(1)
    job.wait_training(1)
    first, traces = job.pids[0], len(job.notes("trace")[0])

    for size in (2, 5, 3, 1, 2):
        job.scale(size)
        status = job.wait_training(size, steps=7)  # More than an epoch, so every size meets the short batch.
        assert job.pids[0] == first
        if size == 5:
            assert sorted((worker.virtual_nodes for worker in status.workers), reverse=True) == shares
        job.wait(
            lambda now, step=status.resizes[-1].step: (now.checkpoint_step or 0) >= step, "the resize's checkpoint"
        )
    status = finish_undisturbed(job)

    assert status.last_failure is None
    assert {resize.reason for resize in status.resizes} == {"Scaled"}
    assert [(resize.from_, resize.to) for resize in status.resizes][-3:] == [(5, 3), (3, 1), (1, 2)]
    assert any(resize.step % 6 for resize in status.resizes), "no resize fell in mid-epoch"
    assert len(job.notes("trace")[0]) == traces
    assert job.notes("step")[0] == list(range(1, status.step + 1))
    assert len(job.notes("result")[0][0]["loss"]) == status.step / 6


@pytest.mark.slow
def test_ctrl_c_checkpoints_and_a_second_run_resumes_on_another_size(local_job):
    job = local_job(script=NUMPY_SCRIPT).start(2)
    job.wait_training(2)
    pids = job.all_pids()
    for pid in [job.controller.pid, *pids]:
        assert psutil.Process(pid).net_connections("inet") == []
    for peer in job.status.membership.members:
        assert os.stat(peer.address).st_mode & 0o077 == 0
    shown = json.loads(virtualflow("status", job.folder.path, "--json").stdout)
    assert sorted(worker["pid"] for worker in shown["status"]["workers"]) == sorted(pids)
    assert "already running" in virtualflow("run", "--dir", job.folder.path, "--virtual-nodes", 8, "true").stderr
    assert virtualflow("logs", job.folder.path, "--worker", 7).returncode == 2
    assert "Use 8 replicas or fewer" in virtualflow("scale", job.folder.path, 9).stderr

    job.controller.send_signal(signal.SIGINT)
    assert job.controller.wait(60) == 130
    assert not any(map(is_running, pids))
    stopped_at = job.notes("step")[0][-1]

    job.start(1).wait_training(1)
    status = finish_undisturbed(job)
    assert job.notes("step")[2][0] == stopped_at + 1
    assert f"digest: {status.digest}" in virtualflow("status", job.folder.path).stdout


@pytest.mark.slow
def test_training_goes_on_without_the_controller_and_a_loss_waits_for_it(local_job):
    job = local_job(script=NUMPY_SCRIPT).start(2)
    job.wait_training(2)
    pids = job.pids
    job.kill_controller()
    steps = len(job.notes("step")[0])
    wait_for(lambda: len(job.notes("step")[0]) > steps + 3, "steps without the controller")

    # With nobody to arrange a handover, SIGTERM makes a worker checkpoint and go.
    os.kill(pids[1], signal.SIGTERM)
    wait_for(lambda: not is_running(pids[1]), "the worker to leave")
    assert list((job.folder.path / "checkpoints").glob("*-worker-1.vfckpt"))

    job.start(1).wait_training(1)
    assert job.pids == {0: pids[0]}
    status = finish_undisturbed(job)
    assert job.notes("step")[0] == list(range(1, status.step + 1))
