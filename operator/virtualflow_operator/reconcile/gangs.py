"""Kueue admits a job's first `minReplicas` workers as one gang, and each further worker by itself.

A gang is a pod group, and has a fixed number of seats. Kueue keeps a seat's quota for a replacement, and evicts the
whole gang if a seat is without a ready pod for too long. So seats are filled first, and given up last. Where one cannot
be filled again, the job moves to workers that queue by themselves.
"""

import dataclasses
from collections import Counter

from virtualflow_api.status import Gang
from virtualflow_operator.reconcile.round import Round, ids, is_finished, is_leaving
from virtualflow_operator.reconcile.view import Placement, Worker

POD_GROUP_SHORT = "PodGroupShort"


def leave_if_short(round: Round, slots: list[Placement]) -> None:
    """Moves the gang's workers out if a seat cannot be filled again."""
    seated = _seated(round)
    if not (round.size and seated and not _wait(seated) and (cause := _why_short(round, slots))):
        round.clear_condition(POD_GROUP_SHORT, "Resolved")
        return
    round.moving |= ids(worker for worker in seated if not is_finished(worker))
    message = f"Kueue's pod group cannot be kept whole, since {cause}. Its pods leave once another worker has joined."
    round.warn(POD_GROUP_SHORT, "Moving", message)


def disband_if_useless(round: Round) -> None:
    """Retires waiting workers that form an incomplete gang, or that would start the job singly in a gang's place."""
    gang, seated = round.ledger.gang, _seated(round)
    if gang and _wait(seated) and not len(seated) == len(gang.seats) == _floor(round):
        for worker in seated:
            round.retire(worker)
    if not _seated(round):
        round.ledger.gang = None
        if _floor(round) > 1 and _wait(staff := round.staff):
            for worker in staff:
                round.retire(worker)


def seats(round: Round) -> set[int]:
    """Returns the ids of the workers that have a seat."""
    return set(round.ledger.gang.seats if round.ledger.gang else ())


def seated_first(round: Round, workers: list[Worker]) -> list[Worker]:
    seated = seats(round)
    return sorted(workers, key=lambda worker: worker.id not in seated)


def open_seats(round: Round, slots: list[Placement]) -> dict[int, Placement]:
    """Returns the kind of worker for each seat that needs a new one, by the seat's index."""
    if not (gang := round.ledger.gang) or _why_short(round, slots):
        return {}
    staff = ids(round.staff)
    return {index: Placement(group) for index, group in enumerate(gang.groups) if gang.seats[index] not in staff}


def place(round: Round, missing: list[Placement], reserved: dict[int, Placement], most: int) -> list[Placement]:
    """Returns the workers to create now, in the order of their ids: those for seats, and up to `most` of `missing`."""
    size, first = _floor(round), round.ledger.next_worker
    if not (gang := round.ledger.gang):
        if size < 2 or len(missing) < size or round.staff:
            return missing[:most]
        groups, template = [placement.group for placement in missing[:size]], round.spec.template_hash
        round.ledger.gang = Gang(first=first, seats=list(range(first, first + size)), groups=groups, template=template)
        return [dataclasses.replace(placement, gang=round.ledger.gang) for placement in missing[:size]]
    if _wait(_seated(round)):
        return []
    # Kueue would delete a replacement as one too many for as long as it counts the old pod.
    vacant = [index for index in reserved if gang.seats[index] not in round.workers]
    for worker, index in enumerate(vacant, first):
        gang.seats[index] = worker
    return [dataclasses.replace(reserved[index], gang=gang) for index in vacant] + missing[:most]


def _why_short(round: Round, slots: list[Placement]) -> str | None:
    gang = round.ledger.gang
    assert gang
    if len(gang.seats) > round.size or Counter(gang.groups) - Counter(slot.group for slot in slots):
        return "the job now wants fewer such workers"
    for worker in map(round.workers.get, gang.seats):
        if worker and worker.exit and worker.exit.code == 0:
            return f"{round.name(worker)} exited with code 0, and Kueue takes no replacement for a pod that succeeded"
    if gang.template != round.spec.template_hash and len(_seated(round)) < len(gang.seats):
        return "it has lost a pod, and a new one would differ from those that Kueue admitted"
    return None


def _floor(round: Round) -> int:
    return min(round.spec.min_replicas, round.size) if round.job.queue else 1


def _seated(round: Round) -> list[Worker]:
    gang = round.ledger.gang
    return [worker for worker in round.among(gang.seats) if not is_leaving(worker)] if gang else []


def _wait(workers: list[Worker]) -> bool:
    return bool(workers) and all(worker.gated for worker in workers)
