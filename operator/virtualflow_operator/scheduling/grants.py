"""Turns a pool and its jobs into a grant for each job, with the reason for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial

from virtualflow_api.job import Job
from virtualflow_api.messages import CHECKPOINT_FAILED
from virtualflow_api.pool import PoolSpec
from virtualflow_api.status import Grant
from virtualflow_operator.scheduling.capacity import Capacity, workers_in
from virtualflow_operator.scheduling.claim import Claim, Supply, TypeClaim
from virtualflow_operator.scheduling.policies import POLICIES
from virtualflow_operator.scheduling.scaling_model import ScalingModel

Verdict = tuple[str, str]
"""A reason and a message. Messages hold nothing that other jobs change, or each arrival would rewrite every status."""


@dataclass(frozen=True)
class Applicant:
    """A job that has not finished."""

    job: Job
    units: int
    """The units of the pool's resource that each of its workers takes."""
    grant: Grant | None
    """The grant that it has so far."""
    has_pods: bool
    training: Mapping[str, int] = field(default_factory=dict)
    """The number of its members on each type of GPU."""


def share_out(
    spec: PoolSpec, capacity: Capacity, applicants: Sequence[Applicant], now: datetime
) -> tuple[list[Grant], float | None]:
    """Returns grants in the order of the applicants, and the timestamp at which to ask again if nothing happens."""
    policy, units = POLICIES[spec.policy], capacity.units
    claims = [_claim(applicant, _priority(spec, applicant.job), now) for applicant in applicants]
    barred: dict[str, Verdict] = {}
    too_large: dict[str, Verdict] = {}
    types = capacity.units_by_type if spec.policy == "efficient" else {}
    for applicant, claim in zip(applicants, claims, strict=True):
        usable = capacity
        if types:
            claim.types = _type_claim(spec, capacity, applicant)
            usable = _usable(spec, capacity, claim)
        if verdict := _bar(spec, applicant) or _misfit(spec, usable, claim, claim.floor):
            barred[claim.name] = verdict
            claim.granted = claim.kept if applicant.has_pods else 0
            units -= claim.granted * claim.units
            for name in types.keys() & applicant.training.keys():
                types[name] -= min(claim.granted, applicant.training[name]) * claim.units
        elif verdict := _misfit(spec, usable, claim, policy.least(claim)):
            too_large[claim.name] = verdict
        else:
            claim.demand = min(claim.demand, workers_in(usable.now, claim.units))

    eligible = [claim for claim in claims if claim.name not in barred]
    queue = sorted((c for c in eligible if not c.granted and c.name not in too_large), key=policy.rank)
    supply = Supply(units, spec.grow_seconds, types, spec.type_speeds, spec.mix_types)
    plan = policy.allocate([c for c in eligible if c.granted], queue, supply, now.timestamp())
    spare = units - sum(plan.workers.get(claim.name, 0) * claim.units for claim in eligible)

    grants = []
    for applicant, claim in zip(applicants, claims, strict=True):
        workers = claim.granted if claim.name in barred else plan.workers.get(claim.name, 0)
        verdict = barred.get(claim.name) or (None if workers else too_large.get(claim.name))
        reason, message = verdict or _explain(spec, applicant, claim, workers, spare)
        if claim.priority < applicant.job.spec.priority:
            message += f" Its priority counts as {claim.priority}, the highest that the pool allows its namespace."
        grants.append(_grant(applicant, workers, reason, message, now))
        grants[-1].types = plan.types.get(claim.name)
    return grants, plan.review


def without_pool(applicant: Applicant, now: datetime) -> Grant:
    """Returns the grant of a job whose pool does not exist. A job whose pool was deleted trains on as it was."""
    spec = applicant.job.spec
    workers = min(spec.replicas, applicant.grant.workers) if applicant.grant and not spec.suspend else 0
    message = (
        f"The operator knows no VirtualFlowPool named {spec.pool}. Create it. "
        "An operator that is limited to some namespaces serves no pools."
    )
    return _grant(applicant, workers, "NoPool", message, now)


def _claim(applicant: Applicant, priority: int, now: datetime) -> Claim:
    job, grant = applicant.job, applicant.grant
    spec, status = job.spec, job.status
    arrival = (job.metadata.creation_timestamp or now).timestamp()
    failing = status.condition(CHECKPOINT_FAILED)
    return Claim(
        name=f"{job.metadata.namespace}/{job.metadata.name}/{job.metadata.uid}",
        arrival=arrival,
        priority=priority,
        demand=spec.replicas,
        scaling=ScalingModel(spec.virtual_nodes, status.timings),
        floor=spec.min_replicas,
        units=applicant.units,
        can_checkpoint=spec.checkpoint is not None and not (failing and failing.status == "True"),
        granted=grant.workers if grant and not spec.suspend else 0,
        since=grant.since.timestamp() if grant else arrival,
        steps_done=status.step,
        steps_left=None if status.total_steps is None else max(0, status.total_steps - status.step),
        pause_seconds=next((r.pause_seconds for r in reversed(status.resizes) if r.reason == "Scaled"), 0),
    )


def _type_claim(spec: PoolSpec, capacity: Capacity, applicant: Applicant) -> TypeClaim:
    job, grant = applicant.job, applicant.grant
    limits = {
        name: min(allowed, workers_in(part.now, max(1, applicant.units)))
        for name, part in capacity.types.items()
        if (
            allowed := sum(
                g.max_replicas for g in job.spec.kinds_of_worker if job.spec.may_run_on(g, spec.type_label, name)
            )
        )
    }
    granted = grant.types if grant and grant.types else applicant.training
    return TypeClaim(limits, granted, applicant.training, job.status.node_seconds or {})


def _usable(spec: PoolSpec, capacity: Capacity, claim: Claim) -> Capacity:
    assert claim.types
    if spec.mix_types or not claim.types.limits:
        return capacity.of_types(claim.types.limits)
    parts = [capacity.types[name] for name in claim.types.limits]
    workers = partial(workers_in, units=max(1, claim.units))
    return Capacity(max((part.now for part in parts), key=workers), max((part.at_best for part in parts), key=workers))


def _priority(spec: PoolSpec, job: Job) -> int:
    own = next((tenant.max_priority for tenant in spec.namespaces or [] if tenant.name == job.metadata.namespace), None)
    return min(job.spec.priority, own or spec.max_priority or job.spec.priority)


def _bar(spec: PoolSpec, applicant: Applicant) -> Verdict | None:
    namespace = applicant.job.metadata.namespace
    if applicant.job.spec.suspend:
        return "Suspended", "The job is suspended."
    if spec.namespaces is not None and all(tenant.name != namespace for tenant in spec.namespaces):
        return "NotAllowed", f"The pool does not list the namespace {namespace}. Ask its owner to add it."
    if not applicant.units:
        cure = f", or claim a device of the class {spec.claimed_class}" if spec.claimed_class else ""
        message = f"The pool shares {spec.resource}, and the template asks for none. Add it to the limits{cure}."
        return "NoResource", message
    return None


def _misfit(spec: PoolSpec, capacity: Capacity, claim: Claim, least: int) -> Verdict | None:
    need = f"It needs {least} worker(s) of {claim.units} {spec.resource} each"
    if (most := workers_in(capacity.at_best, claim.units)) < least:
        field = "minReplicas" if least == claim.floor and spec.policy != "priority" else "replicas"
        cure = f"Lower {field}, or enlarge" if most else "Ask for less, or enlarge" if claim.units > 1 else "Enlarge"
        where = "the types of GPU that it may have offer" if claim.types else "the whole pool has"
        return "NeverFits", f"{need}, and {where} room for {most}. {cure} the pool."
    if workers_in(capacity.now, claim.units) < least:
        return "Queued", f"{need}, and waits for nodes that are out of service or taken by other pods."
    return None


def _explain(spec: PoolSpec, applicant: Applicant, claim: Claim, workers: int, spare: int) -> Verdict:
    demand = applicant.job.spec.replicas
    if workers == demand:
        return "FullDemand", f"It has all {demand} worker(s) that it asks for."
    if workers and spec.policy == "efficient" and spare >= claim.units and claim.floor <= workers < claim.demand:
        return "NoGain", f"It has {workers} of {demand} workers. Those that are free would not finish it sooner."
    if workers:
        return "Shared", f"It has {workers} of {demand} workers: its share under the policy {spec.policy}."
    if claim.granted or (applicant.grant and applicant.grant.reason == "Preempted"):
        return "Preempted", "The pool took its workers. It resumes from its checkpoint when there is room."
    return "Queued", f"It waits for its turn under the policy {spec.policy}."


def _grant(applicant: Applicant, workers: int, reason: str, message: str, now: datetime) -> Grant:
    old = applicant.grant
    since = old.since if old else applicant.job.metadata.creation_timestamp
    if since is None or bool(workers) != bool(old and old.workers):
        since = now.replace(microsecond=0)
    return Grant(workers=workers, reason=reason, message=message, since=since)
