"""The settings that the operator's flags give to all jobs."""

from dataclasses import dataclass

from virtualflow_api.job import Job


@dataclass(frozen=True)
class OperatorSettings:
    """How the operator isolates, protects and encrypts the jobs that it serves."""

    network_policy_from: str | None = None
    """The namespace from which NetworkPolicies admit the operator. If it is None, jobs get no NetworkPolicy."""
    open_declared_ports: bool = False
    disruption_budgets: bool = False
    own_namespace: str | None = None
    """The operator's own namespace. A job there gets a warning, since its pods could take the operator's key."""
    encrypted: bool | None = None
    """The value for jobs that leave `spec.encrypted` unset."""

    def encrypts(self, job: Job) -> bool | None:
        return self.encrypted if job.spec.encrypted is None else job.spec.encrypted
