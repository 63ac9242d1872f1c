from tests.operator.kube.builders import UID, job
from virtualflow_operator.control.credentials import job_credentials
from virtualflow_operator.kube.isolation import build_network_policy, secret_name
from virtualflow_operator.kube.pods import build_pod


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
    assert secret_name(job(), job_credentials(b"old", UID)) != secret_name(job(), job_credentials(b"new", UID))
