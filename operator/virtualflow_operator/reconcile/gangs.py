"""Starting a job that Kueue admits: its first `minReplicas` workers as one gang, and each further one by itself."""

import dataclasses

from virtualflow_api.status import Gang
from virtualflow_operator.reconcile.round import Round, is_leaving
from virtualflow_operator.reconcile.view import Placement, Worker


def disband_if_useless(round: Round) -> None:
    """A gang that lacks a worker is never admitted, and single workers must not start the job in a gang's place."""
    gang, seated = round.ledger.gang, _seated(round)
    if gang and _wait(seated) and not len(seated) == len(gang.seats) == _floor(round):
        for worker in seated:
            round.retire(worker)
    if not _seated(round):
        round.ledger.gang = None
        if _floor(round) > 1 and _wait(staff := round.staff):
            for worker in staff:
                round.retire(worker)


def found(round: Round, missing: list[Placement]) -> list[Placement]:
    """Returns the workers of a new gang, if the job needs one."""
    size, first = _floor(round), round.ledger.next_worker
    if size < 2 or len(missing) < size or round.staff:
        return []
    round.ledger.gang = gang = Gang(first=first, seats=list(range(first, first + size)))
    return [dataclasses.replace(placement, gang=gang) for placement in missing[:size]]


def seat(round: Round, missing: list[Placement]) -> list[Placement]:
    """Returns those that may be created now. Kueue keeps the quota of a gang's crashed pod for its replacement."""
    if not (gang := round.ledger.gang):
        return missing
    if _wait(_seated(round)):
        return []
    missing, template = list(missing), round.spec.template_hash
    for index, worker in enumerate(map(round.workers.get, gang.seats)):
        if worker and worker.exit and worker.exit.code != 0 and not worker.lingering and worker.template == template:
            alike = (place for place, other in enumerate(missing) if other.group == worker.group and not other.gang)
            if (place := next(alike, None)) is not None:
                gang.seats[index] = round.ledger.next_worker + place
                missing[place] = dataclasses.replace(missing[place], gang=gang)
    return missing


def _floor(round: Round) -> int:
    return min(round.spec.min_replicas, round.size) if round.job.queue else 1


def _seated(round: Round) -> list[Worker]:
    gang = round.ledger.gang
    return [worker for worker in round.among(gang.seats) if not is_leaving(worker)] if gang else []


def _wait(workers: list[Worker]) -> bool:
    return bool(workers) and all(worker.gated for worker in workers)
