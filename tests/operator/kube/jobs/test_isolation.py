import pytest

from tests.operator.kube.builders import UID, job
from virtualflow_operator.control.credentials import job_key
from virtualflow_operator.kube.jobs.isolation import build_network_policy, network_trust, secret_name
from virtualflow_operator.kube.pods.worker import build_pod
from virtualflow_operator.kube.settings import OperatorSettings


def test_a_policy_admits_the_jobs_pods_and_the_operator_on_one_port():
    policy = build_network_policy(job(), "system")["spec"]
    own, operator = policy["ingress"]
    assert policy["podSelector"]["matchLabels"].items() <= build_pod(job(), 0, "secret")["metadata"]["labels"].items()
    assert own == {"from": [{"podSelector": policy["podSelector"]}]}
    (peer,) = operator["from"]  # In one peer, both selectors must match.
    assert peer["namespaceSelector"] == {"matchLabels": {"kubernetes.io/metadata.name": "system"}}
    assert peer["podSelector"]["matchLabels"]
    assert operator["ports"] == [{"port": 7470, "protocol": "TCP"}, {"port": 7471, "protocol": "TCP"}]


def test_declared_ports_are_opened_only_on_request_and_never_the_workers_own():
    ports = [{"containerPort": 6006}, {"containerPort": 7472}, {"name": "numberless"}]
    sidecar = {"name": "metrics", "ports": [{"containerPort": 8125, "protocol": "UDP"}]}
    declaring = job({"ports": ports}, {"initContainers": [sidecar]})
    assert build_network_policy(declaring, "system") == build_network_policy(job(), "system")
    policy = build_network_policy(declaring, "system", open_declared_ports=True)
    opened = [{"port": 6006, "protocol": "TCP"}, {"port": 8125, "protocol": "UDP"}]
    assert policy["spec"]["ingress"][2:] == [{"ports": opened}]


def test_a_new_operator_key_gives_a_new_secret():
    assert secret_name(job(), job_key(b"old", UID)) != secret_name(job(), job_key(b"new", UID))


@pytest.mark.parametrize(
    ("own", "default", "needs_isolation"), [(None, None, True), (None, False, False), (False, None, False)]
)
def test_nccl_needs_a_policy_unless_the_job_or_the_chart_decides(own, default, needs_isolation):
    trust = network_trust(job(encrypted=own), OperatorSettings("system", encrypted=default))
    assert trust.needs_isolation == trust.checks_isolation == needs_isolation
    assert OperatorSettings(encrypted=False).encrypts(job(encrypted=True))


def test_no_check_can_vouch_for_pods_that_no_policy_covers():
    assert "hostNetwork" in network_trust(job(pod={"hostNetwork": True}), OperatorSettings("system")).exposure
    assert "no NetworkPolicy" in network_trust(job(), OperatorSettings()).exposure
