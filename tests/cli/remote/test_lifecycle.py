"""What `suspend` and `resume` refuse, against an object that stands in for the API server."""

import pytest

from tests.cli.commands.test_submit import kubeconfig, make
from tests.operator.reconcile.world import World
from virtualflow_api.workspace import Prepared
from virtualflow_cli.remote import workspace
from virtualflow_cli.remote.connection import ApiServer
from virtualflow_cli.remote.lifecycle import PREPARING_LABEL
from virtualflow_client import Cluster, ClusterError


class Server:
    """It stores one job, and records each patch."""

    def __init__(self):
        self.job, self.patches = None, []

    def request(self, method, path, body=None, **query):
        if "/virtualflowjobs" not in path:
            return {}
        if method == "POST":
            self.job = body | {"metadata": body["metadata"] | {"uid": "1"}}
        if method == "PATCH":
            self.patches.append(body)
        return self.job


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(ApiServer, "request", (server := Server()).request)
    return server


@pytest.fixture
def cluster(server, tmp_path):
    return Cluster(kubeconfig=kubeconfig(tmp_path / "config", "own", 1))


def test_only_its_submit_starts_a_job_whose_code_is_being_prepared(server, cluster, tmp_path, monkeypatch):
    def prepare(*arguments):
        for change in (cluster.job("train").resume, cluster.job("train").suspend):
            with pytest.raises(ClusterError, match=r"has no code yet.*delete the job"):
                change()
        return Prepared(inline=b"code")

    monkeypatch.setattr(workspace, "prepare", prepare)
    make(code := tmp_path / "code", {"train.py": b"", "requirements.txt": b"pandas"})
    cluster.submit("train", "image", ["python", "train.py"], virtual_nodes=1, code=code, queue="ours")

    [patch] = server.patches
    assert patch["metadata"]["labels"] == {PREPARING_LABEL: None} and patch["spec"]["suspend"] is False
    assert sorted(server.job["metadata"]["labels"].values()) == ["ours", "true"]


def test_a_job_with_no_storage_is_not_suspended_once_it_has_started(server, cluster):
    server.job = World(checkpoint=None).run(2, train=False).job.to_dict()
    with pytest.raises(ClusterError, match="would lose its progress"):
        cluster.job("job").suspend()
    assert not server.patches
