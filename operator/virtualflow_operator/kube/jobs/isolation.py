"""The Secret and the NetworkPolicy that keep strangers out of a job."""

import hashlib

from virtualflow_api.job import Job
from virtualflow_api.messages import Port
from virtualflow_operator.kube.client import NETWORK_POLICIES, SECRETS, Client, Object, Rejected
from virtualflow_operator.kube.jobs.events import Events
from virtualflow_operator.kube.ownership import JOB_UID_LABEL, owned_metadata, unique_name
from virtualflow_operator.kube.pods.refusals import malformed_template, over_quota, refusal
from virtualflow_operator.kube.settings import OperatorSettings
from virtualflow_operator.reconcile.decision import Event
from virtualflow_operator.reconcile.view import NetworkTrust

OPERATOR_LABELS = {"app.kubernetes.io/name": "virtualflow", "app.kubernetes.io/component": "operator"}


async def isolate(client: Client, job: Job, key: str, settings: OperatorSettings, events: Events) -> None:
    """Makes sure that the job's Secret and NetworkPolicy exist. Raises `Refused` if they cannot be made."""
    namespace = job.metadata.namespace
    try:
        await client.request("POST", SECRETS.path(namespace), build_secret(job, key))
    except Rejected as error:
        # A quota is checked before existence, so a full one refuses even the Secret that running workers use.
        in_use = over_quota(error) and job.status.membership.number > 0
        if error.reason != "AlreadyExists" and not in_use:
            raise refusal(error) from None
    if operator_namespace := settings.network_policy_from:
        with malformed_template():
            policy = build_network_policy(job, operator_namespace, settings.open_declared_ports)
        try:
            await client.apply(NETWORK_POLICIES, policy)
        except Rejected as error:
            raise refusal(error) from None
    if namespace == settings.own_namespace and not job.status.ledger.next_worker:
        message = (
            "The job runs in the operator's own namespace, where any pod can mount the operator's key and use its "
            "rights. Install the chart in a namespace of its own, such as virtualflow-system."
        )
        await events.post(Event("SharedNamespace", message, warning=True))


def secret_name(job: Job, key: str) -> str:
    # The operator cannot read a Secret to see whether it is current, so the name follows the contents.
    return f"{job.metadata.name}-{hashlib.sha256(key.encode()).hexdigest()[:10]}"


def build_secret(job: Job, key: str) -> Object:
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": owned_metadata(job, secret_name(job, key)),
        "immutable": True,
        "stringData": {"key": key},
    }


def network_trust(job: Job, settings: OperatorSettings) -> NetworkTrust:
    """Says what the job's network must show before its workers may use NCCL, which is not encrypted."""
    if settings.encrypts(job) is not None:
        return NetworkTrust()
    if not settings.network_policy_from:
        return NetworkTrust(True, "the operator gives jobs no NetworkPolicy")
    if job.spec.template["spec"].get("hostNetwork"):
        return NetworkTrust(True, "no NetworkPolicy covers a pod with hostNetwork")
    return NetworkTrust(True)


def build_network_policy(job: Job, operator_namespace: str, open_declared_ports: bool = False) -> Object:
    """Admits the job's own pods, and the operator on two ports. A template's own ports are opened only on request.

    The operator finds out whether the policy is enforced by trying the engine's port, so that must stay closed to it.
    """
    own_pods = {"matchLabels": {JOB_UID_LABEL: job.metadata.uid}}
    operator = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": operator_namespace}},
        "podSelector": {"matchLabels": OPERATOR_LABELS},
    }
    ingress: list[Object] = [
        {"from": [{"podSelector": own_pods}]},
        {"from": [operator], "ports": [{"port": port, "protocol": "TCP"} for port in (Port.AGENT, Port.PEER_RPC)]},
    ]
    if open_declared_ports and (declared := _declared_ports(job.spec.template["spec"])):
        ingress.append({"ports": declared})
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": owned_metadata(job, unique_name(job)),
        "spec": {"podSelector": own_pods, "policyTypes": ["Ingress"], "ingress": ingress},
    }


def _declared_ports(pod_spec: Object) -> list[Object]:
    ports = [
        {"port": port.get("containerPort"), "protocol": port.get("protocol") or "TCP"}
        for container in pod_spec["containers"] + (pod_spec.get("initContainers") or [])
        for port in container.get("ports") or []
    ]
    # An entry without a number would open every port.
    return [port for port in ports if port["port"] not in (None, Port.AGENT, Port.PEER_RPC, Port.ENGINE)]
