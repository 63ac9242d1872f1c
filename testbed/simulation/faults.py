"""What can go wrong. Every fault ends, by itself or with its worker, so a job that then does not end has a bug."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from testbed.simulation.cluster import Cluster
from testbed.simulation.disk import Disk
from testbed.simulation.host import SimulatedHost
from testbed.simulation.network import OPERATOR, Network, name
from testbed.simulation.operator_process import Operator
from testbed.simulation.world import World
from testbed.simulation.wrong_results import WrongResults
from virtualflow_api.job import AuditSpec
from virtualflow_api.status import Phase


@dataclass
class Faults:
    """Each public method is a fault. It takes a running worker, which it may ignore, and says what it has done."""

    world: World
    cluster: Cluster
    network: Network
    disk: Disk
    operator: Operator
    wrong: WrongResults

    def kill(self, worker: int) -> str:
        self.cluster.kill(worker)
        return f"worker {worker}"

    def kill_all(self, worker: int) -> str:
        return ", ".join([self.kill(each) for each in self.cluster.running])

    def evict(self, worker: int) -> str:
        self.cluster.delete_pod(worker, grace := self.world.chance.choice([2, 30]))
        return f"worker {worker}, with {grace} s of grace"

    def lose_node(self, worker: int) -> str:
        self.cluster.lose_node(worker)
        return f"of worker {worker}"

    def freeze(self, worker: int) -> str:
        threads = self.cluster.hosts[worker].clock
        threads.freeze()
        return f"worker {worker}, {self._later(threads.thaw)}"

    def slow_worker(self, worker: int) -> str:
        """It lasts long enough for the others to take over the worker's virtual nodes, or to make it a standby."""
        host, chance = self.cluster.hosts[worker], self.world.chance
        host.slowdown = chance.choice([3, 8, 8])
        self.world.loop.call_later(seconds := chance.uniform(10, 60), setattr, host, "slowdown", 1)
        return f"worker {worker}, {host.slowdown} times, for {seconds:.1f} s"

    def hang_at_start(self, worker: int) -> str:
        """The worker is killed, and for a while every new one hangs before `vf.init()`, as on a dead mount."""
        self.cluster.hanging_until = self.world.loop.time() + (seconds := self.world.chance.uniform(3, 10))
        return f"{self.kill(worker)} is killed, and those that start within {seconds:.1f} s hang"

    def compute_wrongly(self, worker: int) -> str:
        """The fault lasts as long as the worker, or may end after one result if every node is audited."""
        if not (audit := self._make_faulty(host := self.cluster.hosts[worker])):
            return "nobody"
        host.wrong_results = self.world.chance.choice([1, math.inf]) if audit.every_steps == 1 else math.inf
        return f"worker {worker}, {'once' if host.wrong_results == 1 else 'from now on'}"

    def compute_wrongly_at_times(self, worker: int) -> str:
        """The worker gets one result wrong, is sound for long enough to pass audits, and then fails for good."""
        if not self._make_faulty(host := self.cluster.hosts[worker]):
            return "nobody"
        host.wrong_results, self.wrong.comes_and_goes = 1, True
        self.world.loop.call_later(seconds := self.world.chance.uniform(2, 4), setattr, host, "wrong_results", math.inf)
        return f"worker {worker}, once, and always after {seconds:.1f} s"

    def lose_one_message(self, worker: int) -> str:
        self.network.to_lose += 1
        return "the next"

    def lose_messages(self, worker: int) -> str:
        return self._set(self.network, "loss", self.world.chance.choice([0.02, 0.3]), 0)

    def delay_messages(self, worker: int) -> str:
        return self._set(self.network, "lateness", self.world.chance.choice([0.02, 0.3]), 0)

    def repeat_messages(self, worker: int) -> str:
        return self._set(self.network, "repetition", 0.5, 0)

    def partition(self, worker: int) -> str:
        other = self.world.chance.choice([None, OPERATOR, *(each for each in self.cluster.running if each != worker)])
        cut = self.world.chance.choice([(worker, other), (other, worker), (OPERATOR, None)])
        self.network.cuts.append(cut)
        return f"from {name(cut[0])} to {name(cut[1])}, {self._later(lambda: self.network.cuts.remove(cut))}"

    def stale_cache(self, worker: int) -> str:
        return self._set(self.operator, "lag", self.world.chance.choice([1, 5, 20]), 0)

    def fail_requests(self, worker: int) -> str:
        return self._set(self.operator, "failure", 0.3, 0)

    def restart_operator(self, worker: int) -> str:
        self.operator.stop()
        return self._later(self.operator.start)

    def fill_disk(self, worker: int) -> str:
        return self._set(self.disk, "full", True, False)

    def slow_disk(self, worker: int) -> str:
        return self._set(self.disk, "slowdown", self.world.chance.choice([30, 300]), 1)

    def resize(self, worker: int) -> str:
        size = self.world.chance.randint(1, min(5, self.cluster.job.spec.virtual_nodes))
        self.cluster.edit_spec(replicas=size)
        return f"to {size}"

    def resize_rapidly(self, worker: int) -> str:
        for _ in range(4):
            self.world.loop.call_later(self.world.chance.uniform(0, 6), lambda: self.world.note(self.resize(worker)))
        return self.resize(worker)

    def suspend(self, worker: int) -> str:
        """Half the time the owner waits for the phase, so a drain that never ends is seen."""

        def resume() -> None:
            status = self.cluster.job.status
            if waits and self.cluster.job.spec.suspend and status.phase != Phase.SUSPENDED and not status.finished:
                self.world.loop.call_later(1, resume)
            else:
                self.cluster.edit_spec(suspend=False)

        waits = self.world.chance.random() < 0.5
        self.cluster.edit_spec(suspend=True)
        return f"{self._later(resume)}{', and until it is Suspended' if waits else ''}"

    def _make_faulty(self, host: SimulatedHost) -> AuditSpec | None:
        """Returns the job's audits if this may be the history's one faulty worker, and otherwise does nothing."""
        audit = self.cluster.job.spec.audit
        if not audit or any(each.is_faulty for each in self.cluster.hosts.values()):
            return None
        host.is_faulty = True
        return audit

    def _set(self, target: object, attribute: str, value: float, normal: float) -> str:
        setattr(target, attribute, value)
        return f"{attribute} {value}, {self._later(lambda: setattr(target, attribute, normal))}"

    def _later(self, undo: Callable[[], None]) -> str:
        """Undoes a fault after a time that is as often well within the operator's timeouts as beyond them."""
        seconds = 0.3 * 200 ** self.world.chance.random()
        self.world.loop.call_later(seconds, undo)
        return f"for {seconds:.1f} s"


KINDS = [kind for kind in vars(Faults) if not kind.startswith("_")]
