"""What Kubernetes does for one job: it stores the job and its pods, tells watchers of changes, and runs the pods."""

import dataclasses
import signal
from collections.abc import Callable
from typing import Any

from testbed.simulation.host import SimulatedHost
from testbed.simulation.network import Network
from testbed.simulation.world import World
from virtualflow_api.job import Job
from virtualflow_api.messages import CHECKPOINT_FAILED, OUTPUT_NOT_STORED, PEERS_UNREACHABLE, Outcome, Verdict
from virtualflow_api.status import JobStatus
from virtualflow_operator.reconcile.view import Exit, Worker

CAUSED_BY_FAULTS = CHECKPOINT_FAILED, OUTPUT_NOT_STORED, PEERS_UNREACHABLE
NODE_TIMEOUT_SECONDS = 50
"""The time after which the pods of a node that has stopped are given up."""


class Cluster:
    """The API server and the kubelets, as far as one job sees them."""

    def __init__(self, world: World, network: Network, job: Job, run: Callable[[SimulatedHost], None]) -> None:
        self.job = job
        self.pods: dict[int, Worker] = {}
        self.hosts: dict[int, SimulatedHost] = {}
        self.version = 0
        """The resource version, which rises with every change of the job or a pod."""
        self.watchers: list[Callable[[int | None], None]] = []
        """Each is called with the worker whose pod has changed, or with None if the job has."""
        self.hanging_until = 0.0
        """A worker that starts before this time never gets as far as `vf.init()`."""
        self.hung = 0
        self._world = world
        self._network = network
        self._run = run
        self._on_lost_nodes: set[int] = set()
        self._keeper_runs_from = 0.0

    @property
    def running(self) -> list[int]:
        return [worker for worker, host in self.hosts.items() if host.clock.alive]

    def edit_spec(self, **changes: Any) -> None:
        self._store_job(self.job.metadata.generation + 1, spec=self.job.spec.model_copy(update=changes))

    def write_status(self, status: JobStatus) -> None:
        old, new = self.job.status.membership, status.membership
        if old != new:
            self._world.note(
                f"membership {new.number}: members {new.member_ids}, chief {new.chief}, leavers {new.leaver_ids}, "
                f"standbys {new.standby_ids}, interrupts {new.interrupts}"
            )
        self._store_job(self.job.metadata.generation, status=JobStatus.model_validate_json(status.to_json()))

    def create_pod(self, worker: int) -> None:
        if worker in self.pods or worker in self.hosts:
            self._world.violate(f"the id of worker {worker} was used twice")
        self._store_pod(worker, Worker(worker, self.job.spec.template_hash))
        self._world.loop.call_later(self._world.chance.uniform(0.1, 3), self._start, worker)

    def start_keeper(self) -> str | None:
        """Returns the keeper's address, or None until it runs."""
        now = self._world.loop.time()
        self._keeper_runs_from = self._keeper_runs_from or now + self._world.chance.uniform(0.1, 5)
        return "keeper" if now >= self._keeper_runs_from else None

    def delete_pod(self, worker: int, grace_seconds: float) -> None:
        if worker not in self.pods:
            return
        self._change_pod(worker, disrupted=True)
        if worker in self._on_lost_nodes:
            return
        if worker in self.running:
            self.hosts[worker].process.terminate()
            self._world.loop.call_later(grace_seconds, self.kill, worker)
        else:
            self._world.loop.call_later(0.5, self._store_pod, worker, None)

    def kill(self, worker: int) -> None:
        self.hosts[worker].process.die(128 + signal.SIGKILL)

    def lose_node(self, worker: int) -> None:
        """Nothing refuses a connection, and nobody sees the process end."""
        self._on_lost_nodes.add(worker)
        self._network.cuts.append((worker, None))
        self.kill(worker)
        self._world.loop.call_later(NODE_TIMEOUT_SECONDS, self._store_pod, worker, None)

    def _start(self, worker: int) -> None:
        if worker not in self.pods or self.pods[worker].disrupted:
            return

        def on_exit(code: int, outcome: Outcome | None) -> None:
            self._world.note(f"worker {worker} exits with {code}{f': {outcome.verdict}' if outcome else ''}")
            if (
                outcome
                and outcome.verdict in (Verdict.CRASHED, Verdict.FATAL)
                and outcome.reason not in CAUSED_BY_FAULTS
            ):
                self._world.violate(f"worker {worker} raised an error: {outcome.message}")
            if worker not in self._on_lost_nodes:
                exit = Exit(code, outcome.to_json() if outcome else "")
                self._world.loop.call_later(self._world.chance.uniform(0.05, 1.5), self._report_exit, worker, exit)

        self._world.note(f"worker {worker} starts")
        host = self.hosts[worker] = SimulatedHost(self._world, self._network, self.hosts, worker, on_exit)
        if self._world.loop.time() < self.hanging_until:
            self._world.note(f"worker {worker} hangs")
            self.hung += 1
            host.process.run(lambda: host.clock.wait([], None))
        else:
            host.process.run(lambda: self._run(host))
        self._change_pod(worker, address=str(worker))

    def _report_exit(self, worker: int, exit: Exit) -> None:
        if worker in self.pods:
            self._change_pod(worker, exit=exit)
            if self.pods[worker].disrupted:
                self.delete_pod(worker, 0)

    def _store_job(self, generation: int, **changes: Any) -> None:
        self.version += 1
        versions = {"generation": generation, "resource_version": str(self.version)}
        self.job = self.job.model_copy(update={"metadata": self.job.metadata.model_copy(update=versions), **changes})
        self._tell(None)

    def _change_pod(self, worker: int, **changes: Any) -> None:
        if (changed := dataclasses.replace(self.pods[worker], **changes)) != self.pods[worker]:
            self._store_pod(worker, changed)

    def _store_pod(self, worker: int, pod: Worker | None) -> None:
        self.version += 1
        if pod:
            self.pods[worker] = pod
        else:
            self.pods.pop(worker, None)
        self._tell(worker)

    def _tell(self, pod: int | None) -> None:
        for watcher in self.watchers:
            watcher(pod)
