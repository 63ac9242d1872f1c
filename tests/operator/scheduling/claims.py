from virtualflow_api.status import Timing
from virtualflow_operator.scheduling.claim import Claim, Supply
from virtualflow_operator.scheduling.policies import POLICIES
from virtualflow_operator.scheduling.scaling_model import ScalingModel

NOW = 10_000


def claim(name, demand=4, priority=1, arrival=NOW - 1000, nodes=8, step=None, **fields):
    """`step` is the seconds of a virtual node, of the exchange and of the rest. Without it, the job has not trained."""
    timings = [timing(1, *step)] if step else []
    return Claim(name, arrival, priority, demand, ScalingModel(nodes, timings), **{"since": arrival} | fields)


def timing(workers, node, exchange=0, other=0):
    return Timing(workers=workers, node_seconds=node, exchange_seconds=exchange, other_seconds=other)


def allocate(policy, claims, capacity, now=NOW, grow_seconds=10):
    """Returns each job's workers."""
    policy = POLICIES[policy]
    queue = [c for c in claims if not c.granted and policy.least(c) * c.units <= capacity]
    running = [c for c in claims if c.granted]
    plan = policy.allocate(running, sorted(queue, key=policy.rank), Supply(capacity, grow_seconds), now)
    return {c.name: plan.workers.get(c.name, 0) for c in claims}


def carry_out(policy, claims, capacity, now=NOW):
    """Grants what the policy says. Returns how many grants changed."""
    workers, changes = allocate(policy, claims, capacity, now), 0
    for c in claims:
        changes += workers[c.name] != c.granted
        if bool(workers[c.name]) != bool(c.granted):
            c.since = now
        c.granted = workers[c.name]
    return changes
