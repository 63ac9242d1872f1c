import time
from datetime import UTC, datetime, timedelta, timezone

import pytest

from tests.operator.kube.builders import container, job, stored_pod
from virtualflow_api.status import Phase
from virtualflow_cli.remote.pod_logs import PodLogs

START = datetime(2026, 10, 25, 0, 59, 59, tzinfo=UTC)
SECONDS = [0, 0.25, 0.25, 0.25, 1.5, 2]
"""When each line was printed."""


class DroppingKubelet:
    """Stands for both the job's reader and its connection. Each connection to the log brings only one more line."""

    def __init__(self, hours):
        self.connection, self.connections = self, 0
        self.log = []
        for number, (seconds, offset) in enumerate(zip(SECONDS, hours, strict=True)):
            moment = (START + timedelta(seconds=seconds)).astimezone(timezone(timedelta(hours=offset)))
            stamp = moment.isoformat(timespec="microseconds")
            self.log.append((moment, f"{stamp[:26]}000{stamp[26:].replace('+00:00', 'Z')} line {number}\n".encode()))

    def follow(self):
        followed = job()
        while self.connections < len(self.log):
            time.sleep(0.01)
            yield followed
        followed.status.phase = Phase.SUCCEEDED
        yield followed

    def path(self, kind, name=""):
        return name

    def request(self, method, path, **query):
        return {"items": [stored_pod(containerStatuses=[container(running={})])]}

    def lines(self, path, **query):
        self.connections += 1
        since = datetime.fromisoformat(query.get("sinceTime", START.isoformat()))
        return [*(data for moment, data in self.log[: self.connections] if moment >= since), b"rpc error: closed\n"]


@pytest.mark.parametrize(
    "hours", [[0] * 6, [9] * 6, [-7] * 6, [2, 2, 2, 2, 1, 1]], ids=["UTC", "east", "west", "end of summer time"]
)
def test_a_followed_log_has_each_line_once_in_any_time_zone(hours):
    kubelet = DroppingKubelet(hours)
    shown = [line.shown for line in PodLogs(kubelet).lines(follow=True)]

    assert kubelet.connections >= len(SECONDS)
    assert shown == [f"[fashion-0] line {number}" for number in range(len(SECONDS))]
