"""A worker whose device computes wrongly, and what audits must then make of it."""

from collections import Counter

import numpy as np

from testbed.numpy_training.tasks import flipped
from testbed.simulation.cluster import Cluster
from testbed.simulation.host import SimulatedHost
from testbed.simulation.world import World
from virtualflow.core.protocol.lifecycle import Lifecycle, Stage


class WrongResults:
    """Spoils the results of a faulty worker, and checks that audits blame no other."""

    def __init__(self, world: World, cluster: Cluster) -> None:
        self.mishaps: Counter[str] = Counter()
        self._world, self._cluster = world, cluster
        self.comes_and_goes = False
        """Whether the faulty worker is sound at times, so that it can pass an audit after a wrong result."""
        self._was_alone = False
        self._first_group: int | None = None
        """The number of the first group that may have used a wrong result."""
        self._broke = self._was_disputed = False
        cluster.watchers.append(self._watch)

    @property
    def may_be_missed(self) -> bool:
        """Whether the manual allows a wrong result to stay, under "What audits can miss"."""
        audit = self._cluster.job.spec.audit
        if self.comes_and_goes and audit and audit.every_steps > 1:
            return self._was_alone or not self._was_disputed or audit.trust_passed_audits
        return self._was_alone or (self._broke and not self._was_disputed)

    def device(self, host: SimulatedHost, life: Lifecycle, gradient: np.ndarray) -> np.ndarray:
        if not host.wrong_results:
            return gradient
        host.wrong_results -= 1
        self.mishaps["wrong result"] += 1
        if life.stage == Stage.TRAINING:
            self._was_alone |= len(life.membership.members) == 1
            self._first_group = self._first_group or life.membership.number
        elif life.holds_state and life.stage != Stage.DISPUTING:
            self._was_alone = True  # It is finishing an iteration of the script's own loop.
        return flipped(gradient)

    def _watch(self, pod: int | None) -> None:
        job, hosts = self._cluster.job, self._cluster.hosts
        if dispute := job.status.dispute:
            self._was_disputed = True
            if not any(hosts[suspect.worker].is_faulty for suspect in dispute.dispute.suspects):
                self._world.violate("an audit raised a false alarm")
        elif self._first_group and job.spec.audit and job.spec.audit.every_steps > 1:
            is_gone = not any(host.is_faulty and host.clock.alive for host in hosts.values())
            self._broke |= is_gone or job.status.membership.interrupts >= self._first_group
        for wrong in job.status.wrong_workers or []:
            self.mishaps["wrong worker dropped"] = 1
            if not hosts[int(wrong.name.rpartition("-")[2])].is_faulty:
                self._world.violate(f"{wrong.name} was dropped, but is sound")
