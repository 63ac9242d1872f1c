from datetime import UTC, datetime

import pytest

from tests.operator.kube.builders import container, stored_pod
from virtualflow_operator.kube.pods.status import read_rejection, read_worker
from virtualflow_operator.reconcile.view import Exit

NOW = datetime(2026, 1, 1, 12, tzinfo=UTC)
ENDED = container(terminated={"exitCode": 0, "message": "outcome", "reason": "Completed"})


def worker(*containers, **status):
    return read_worker(0, stored_pod(containerStatuses=list(containers), **status), NOW)


def test_a_worker_has_an_address_only_once_its_trainer_runs():
    waiting = worker(container(waiting={"reason": "ContainerCreating"}), container("side", running={}), podIP="1.2.3.4")
    assert (waiting.address, waiting.obstacle) == (None, None)
    assert worker(container(running={}), podIP="1.2.3.4").address == "1.2.3.4"


def test_only_the_trainer_container_ends_a_worker():
    assert worker(container("side", terminated={"exitCode": 1}), container(running={}), phase="Running").exit is None
    ended = worker(container("side", running={}), ENDED, phase="Running")
    assert (ended.exit, ended.lingering) == (Exit(0, "outcome", "Completed"), True)


def test_a_pod_whose_phase_lags_is_not_lingering():
    assert not worker(ENDED, phase="Running").lingering


@pytest.mark.parametrize(
    "end", [{"exitCode": 137, "reason": "ContainerStatusUnknown"}, {"exitCode": 255, "reason": "Unknown"}]
)
def test_an_exit_code_that_the_node_made_up_is_not_believed(end):
    assert worker(container(terminated=end), phase="Failed").exit.code is None
    assert worker(initContainerStatuses=[container("fetch", terminated=end)], phase="Failed").exit.code is None


@pytest.mark.parametrize(
    ("status", "disrupted", "rejection"),
    [
        ({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}}, True, None),
        ({"conditions": [{"type": "DisruptionTarget", "status": "True"}]}, True, None),
        ({"reason": "Evicted", "message": "The node was low on resource: memory."}, True, "Evicted"),
        ({"reason": "NodeShutdown", "message": "Pod was rejected as the node is shutting down."}, True, "NodeShutdown"),
        ({"reason": "Evicted", "message": 'Usage of EmptyDir volume "a" exceeds the limit "1Mi".'}, False, "Evicted"),
        ({"reason": "OutOfnvidia.com/gpu", "message": "Pod was rejected"}, False, "NodeRejected"),
    ],
)
def test_a_pod_that_fails_before_its_trainer_runs_has_ended(status, disrupted, rejection):
    pod = stored_pod(phase="Failed", **status)
    seen = read_worker(0, pod, NOW)
    assert (seen.exit.code, seen.disrupted) == (None, disrupted)
    assert getattr(read_rejection(pod), "reason", None) == rejection


@pytest.mark.parametrize(
    ("status", "reason"),
    [
        ({"conditions": [{"type": "PodScheduled", "status": "False", "reason": "SchedulingGated"}]}, "SchedulingGated"),
        ({"containerStatuses": [container(waiting={"reason": "ImagePullBackOff"})]}, "ImagePullBackOff"),
        ({"initContainerStatuses": [container("proxy", waiting={"reason": "CrashLoopBackOff"})]}, "CrashLoopBackOff"),
        ({"startTime": "2026-01-01T11:50:00Z"}, "SlowStart"),
        ({"startTime": "2026-01-01T11:59:30Z"}, None),
    ],
)
def test_what_holds_a_worker_up_is_named(status, reason):
    assert getattr(read_worker(0, stored_pod(**status), NOW).obstacle, "reason", None) == reason
