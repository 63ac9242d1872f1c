"""Decides whether a group may use NCCL, which neither encrypts nor authenticates."""

from virtualflow_operator.reconcile.round import Round, report_of
from virtualflow_operator.reconcile.view import Worker

CURE = "Where the network is trusted, create the job with encrypted: false"


def obstacle(round: Round, group: list[Worker]) -> str | None:
    """Says why these workers must not use it, in words that follow "because"."""
    if not round.network.needs_isolation:
        return None
    if round.network.exposure:
        return f"NCCL is not encrypted, and {round.network.exposure}. {CURE}"
    old = round.status.membership
    # An operator that has just started knows only what its predecessor decided.
    seen_before = set() if old.nccl_obstacle else set(old.member_ids)
    for worker in group:
        if worker.contact.report and not worker.contact.report.offers_nccl:
            return f"{round.name(worker)} has no GPU"
        if not (worker.id in seen_before if worker.isolated is None else worker.isolated):
            fact = f"the job's NetworkPolicy is not seen to be enforced for {round.name(worker)}"
            return f"NCCL is not encrypted, and {fact}. {CURE}"
    return None


def is_being_checked(round: Round, worker: Worker) -> bool:
    """Returns whether a newcomer's isolation is still unknown. It then waits, so its group need not change engines."""
    return round.network.checks_isolation and report_of(worker).offers_nccl and worker.isolated is None
