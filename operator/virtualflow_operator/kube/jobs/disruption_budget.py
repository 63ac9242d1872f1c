"""The PodDisruptionBudget that keeps drains from taking a job's last copy of its state."""

from virtualflow_api.job import Job
from virtualflow_operator.kube.client import DISRUPTION_BUDGETS, Client, Object, Rejected
from virtualflow_operator.kube.jobs.events import Events
from virtualflow_operator.kube.ownership import JOB_UID_LABEL, owned_metadata, unique_name
from virtualflow_operator.kube.pods.refusals import MAX_MESSAGE
from virtualflow_operator.reconcile.decision import Event


class DisruptionBudget:
    """Keeps one job's budget in line with `ledger.guarded`, if the operator is set to manage budgets."""

    def __init__(self, client: Client, events: Events, enabled: bool) -> None:
        self._client = client
        self._events = events
        self._enabled = enabled
        self._has_been_set = False

    async def update(self, job: Job, guarded: bool) -> None:
        """Takes the stored job, and the value of `guarded` that is about to be stored."""
        # An earlier operator may have run with budgets turned off, so a guarded job's budget is set once in any case.
        if not self._enabled or (guarded == job.status.ledger.guarded and (self._has_been_set or not guarded)):
            return
        try:
            await self._client.apply(DISRUPTION_BUDGETS, build_budget(job, guarded))
        except Rejected as error:
            message = f"The job's PodDisruptionBudget is not up to date: {error}"[:MAX_MESSAGE]
            await self._events.post(Event("NoDisruptionBudget", message, warning=True))
        self._has_been_set = True


def build_budget(job: Job, guarded: bool) -> Object:
    """Returns a budget that keeps one ready pod if `guarded`. A pod that is not ready holds no state, and may go."""
    return {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": owned_metadata(job, unique_name(job)),
        "spec": {
            "selector": {"matchLabels": {JOB_UID_LABEL: job.metadata.uid}},
            "minAvailable": int(guarded),
            "unhealthyPodEvictionPolicy": "AlwaysAllow",
        },
    }
