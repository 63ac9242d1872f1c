"""Compares the simulator's prediction with a run on a real cluster, in which an important job displaces another.

    python -m benchmarks.pool_prediction --kubeconfig FILE [--policy efficient]

It installs the chart and advertises GPUs on every node, so give it a test cluster with the images loaded. Each job
first runs alone. That gives the trace, the time that a worker takes to start, and the undisturbed digests.
"""

import argparse
import math
import sys
import time
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from testbed.cluster.jobs import manifest
from testbed.cluster.kubectl import Kubectl, Release, new_namespace
from testbed.cluster.pools import PodCensus, Pool, advertised, gpus
from virtualflow_cli.simulate.simulator import replay
from virtualflow_cli.simulate.trace import TraceJob
from virtualflow_operator.scheduling.claim import Supply
from virtualflow_operator.scheduling.policies import POLICIES

GPUS = VIRTUAL_NODES = 3
NODE_SECONDS = 0.2
PATIENCE_SECONDS = 600


@dataclass(frozen=True)
class Workload:
    """Describes one of the jobs that compete for the pool."""

    name: str
    arrival: float
    priority: int
    replicas: int
    steps: int


WORKLOADS = [Workload("background", 0, 1, 3, 350), Workload("important", 30, 10, 2, 80)]


@dataclass
class Outcome:
    """Records how a job fared. Its times are seconds since the job's arrival."""

    started: float | None = None
    jct: float | None = None
    digest: str | None = None
    grants: list[int] = field(default_factory=list)


def submit(pool: Pool, workload: Workload) -> None:
    script = Path(__file__).with_name("slow_device.py").read_text()
    command = ["python", "/script/train.py", f"--steps={workload.steps}", f"--node-seconds={NODE_SECONDS}"]
    container = {"command": command, "volumeMounts": [{"name": "script", "mountPath": "/script"}]} | gpus(1)
    pod = {"volumes": [{"name": "script", "configMap": {"name": "script"}}]}
    spec = {"replicas": workload.replicas, "priority": workload.priority, "virtualNodes": VIRTUAL_NODES}
    pool.kubectl.apply(
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "script"}, "data": {"train.py": script}},
        manifest(workload.name, container, pod, pool=pool.name, **spec),
    )


def run(release: Release, workloads: list[Workload], **pool_spec: object) -> dict[str, Outcome]:
    outcomes, arrivals = {workload.name: Outcome() for workload in workloads}, {}
    with (
        new_namespace(release.kubectl) as kubectl,
        Pool(kubectl, capacity=GPUS, **pool_spec) as pool,
        PodCensus(kubectl) as seen,
    ):
        start = time.monotonic() - workloads[0].arrival
        while not all(outcome.jct for outcome in outcomes.values()):
            if time.monotonic() > start + PATIENCE_SECONDS:
                sys.exit(f"The jobs did not end.\n{kubectl('describe', 'vfj')}")
            for workload in workloads:
                if workload.name not in arrivals and time.monotonic() >= start + workload.arrival:
                    submit(pool, workload)
                    arrivals[workload.name] = time.monotonic()
            for job in kubectl.items("vfj"):
                name = job["metadata"]["name"]
                observe(outcomes[name], job.get("status", {}), time.monotonic() - arrivals[name])
            time.sleep(0.5)
    if seen.most > GPUS:
        sys.exit(f"{seen.most} pods held the pool's {GPUS} GPUs at once.")
    return outcomes


def observe(outcome: Outcome, status: dict, seconds: float) -> None:
    if status.get("phase") == "Failed":
        sys.exit(f"A job failed: {status['conditions']}")
    if workers := status.get("grant", {}).get("workers"):
        outcome.grants.append(workers)
    if status.get("replicas") and not outcome.started:
        outcome.started = seconds
    if status.get("phase") == "Succeeded" and not outcome.jct:
        outcome.jct, outcome.digest = seconds, status["digest"]


def traced(workload: Workload, duration: float) -> TraceJob:
    parallel = workload.steps * NODE_SECONDS * math.ceil(VIRTUAL_NODES / workload.replicas)
    return TraceJob(
        name=workload.name,
        arrival_seconds=workload.arrival,
        priority=workload.priority,
        gpus=workload.replicas,
        virtual_nodes=VIRTUAL_NODES,
        duration_seconds=duration,
        serial_fraction=1 - parallel / duration,
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kubeconfig", required=True)
    parser.add_argument("--policy", choices=POLICIES, default="efficient")
    arguments = parser.parse_args()
    release = Release(Kubectl(arguments.kubeconfig, "virtualflow-test"))
    release.install()
    with advertised(release.kubectl, GPUS):
        alone = {w.name: run(release, [w], policy="priority")[w.name] for w in WORKLOADS}
        grow_seconds = round(min(outcome.started for outcome in alone.values()))
        together = run(release, WORKLOADS, policy=arguments.policy, growSeconds=grow_seconds)

    trace = [traced(workload, alone[workload.name].jct) for workload in WORKLOADS]
    print(f"{arguments.policy} on {GPUS} GPUs, where a worker starts in {grow_seconds} s")
    print("| job | JCT alone | predicted JCT | real JCT | predicted grants | real grants | same digest |")
    for predicted in replay(trace, POLICIES[arguments.policy], Supply(GPUS, grow_seconds)):
        name = predicted.job.name
        real, grants = together[name], [workers for _, workers in predicted.grants[:-1]]
        print(
            f"| {name} | {alone[name].jct:.0f} s | {predicted.jct:.0f} s | {real.jct:.0f} s | {grants} "
            f"| {[workers for workers, _ in groupby(real.grants)]} | {real.digest == alone[name].digest} |"
        )
    return any(together[name].digest != alone[name].digest for name in alone)


if __name__ == "__main__":
    sys.exit(main())
