"""Keeps the job's history in its status, thinned so that the object stays small however long the job runs."""

import contextlib
from collections.abc import Sequence

from virtualflow_api.history import FORMAT, Entry, History, Mark, MarkKind, Sample, Shares, Spike
from virtualflow_operator.reconcile.round import Round
from virtualflow_operator.reconcile.script_errors import in_one_line

MOST = {"sample": 100, "shares": 50, "resize": 50, "crash": 20, "checkpoint": 30, "audit": 20, "spike": 40}
MAX_SHARES = 1500
"""The limit on workers' shares, summed over all the mappings that are kept."""
MAX_METRICS = 8
MAX_MESSAGE = 200


def mark(
    round: Round,
    kind: MarkKind,
    message: str,
    step: int,
    pause_seconds: float | None = None,
) -> None:
    message = in_one_line(message)[:MAX_MESSAGE]
    entry = Mark(kind=kind, step=step, time=round.timestamp.timestamp(), message=message, pause_seconds=pause_seconds)
    round.decision.history.append(entry)


def note_mapping(round: Round, step: int) -> None:
    counts = [worker.virtual_nodes for worker in round.status.workers]
    workers = round.status.membership.member_ids
    round.decision.history.append(Shares(step=step, time=round.timestamp.timestamp(), workers=workers, counts=counts))


def note_spikes(round: Round, spikes: Sequence[Spike]) -> None:
    for spike in spikes:
        if spike.step > round.ledger.spike_step:
            round.ledger.spike_step = spike.step
            round.decision.history.append(spike)


def record(round: Round) -> None:
    status, new = round.status, list(round.decision.history)
    history = status.history or History()
    next_step = history.next_step
    if status.step and (status.step >= next_step or status.finished):
        names = sorted(status.metrics, key=lambda name: (name.removeprefix("val_") != "loss", name))[:MAX_METRICS]
        metrics = {name: min(1e300, max(-1e300, float(f"{status.metrics[name]:.4g}"))) for name in names}
        time = round.timestamp.timestamp()
        new.append(Sample(step=status.step, time=time, metrics=metrics, speed=status.examples_per_second))
        next_step = status.step + max(1, status.step // MOST["sample"])
    if not new or history.version > FORMAT:
        return
    with contextlib.suppress(ValueError):  # A damaged history is no reason to stop a job.
        new = history.unpack() + new
    most = MOST | {"shares": min(MOST["shares"], max(2, MAX_SHARES // max(1, status.replicas)))}
    kept = [entry for kind in most for entry in _thinned([entry for entry in new if entry.kind == kind], most[kind])]
    status.history = History.pack(kept, next_step)


def _thinned(entries: Sequence[Entry], most: int) -> list[Entry]:
    """Keeps at most `most` entries. It drops those that leave the smallest gaps, but never the first or the last."""
    kept = [*entries[: -1 : 1 + len(entries) // (2 * most)], *entries[-1:]]  # What follows is quadratic.
    while len(kept) > most:
        del kept[min(range(1, len(kept) - 1), key=lambda index: abs(kept[index + 1].step - kept[index - 1].step))]
    return kept
