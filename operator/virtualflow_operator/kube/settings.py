"""What the operator's flags say of all jobs."""

from dataclasses import dataclass

from virtualflow_api.job import Job


@dataclass(frozen=True)
class OperatorSettings:
    network_policy_from: str | None = None
    """The operator's namespace. Without it, jobs get no NetworkPolicy."""
    open_declared_ports: bool = False
    disruption_budgets: bool = False
    own_namespace: str | None = None
    """Where a job's pods could take the operator's key and rights."""
    encrypted: bool | None = None
    """For jobs that leave `spec.encrypted` unset."""

    def encrypts(self, job: Job) -> bool | None:
        return self.encrypted if job.spec.encrypted is None else job.spec.encrypted
