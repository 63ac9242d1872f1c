"""What the operator's flags say of all jobs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class OperatorSettings:
    network_policy_from: str | None = None
    """The operator's namespace. Without it, jobs get no NetworkPolicy."""
    open_declared_ports: bool = False
    disruption_budgets: bool = False
    own_namespace: str | None = None
    """Where a job's pods could take the operator's key and rights."""
