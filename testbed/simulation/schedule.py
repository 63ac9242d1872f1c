"""When faults strike. They come in bursts, and each burst sets off its faults one after another.

A burst begins at some step, or when the operator warns of trouble. The second kind hits the job during its recovery,
which is short and takes no steps, so that a burst of the first kind would seldom meet it.
"""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from testbed.numpy_training.script import EPOCHS, STEPS
from testbed.numpy_training.tasks import STEPS_PER_EPOCH
from testbed.simulation.faults import KINDS, Faults

PLACES = {"line": 60, "send": 12, "stage": 5, "disk": 4, "api": 8, "chief": 1}
"""A fault can wait for up to so many of these: a lock or clock in a worker's code, a message that it sends, a change
of its stage, an access to storage, a half of a request to the API, or a chief that is about to save a file."""
TIMEOUT_SECONDS = 20
"""A fault strikes after this long if its place does not come."""
RECOVERY_CHANCE = 0.7
COMMON = ["kill", "evict", "resize", "slow_worker", "lose_messages", "compute_wrongly"]


def draw_kinds(chance: random.Random) -> list[str]:
    """Chooses only a few kinds of fault for a history, so that each comes often enough to meet the others."""
    return chance.sample(KINDS, chance.randint(1, 6)) + chance.sample(COMMON, chance.randint(0, 2))


@dataclass(eq=False)
class Pending:
    """The rest of a burst, whose next fault strikes when its place has been passed `countdown` more times."""

    kinds: list[str]
    place: str
    countdown: int


class Schedule:
    """Sets off the faults of one history, and counts them."""

    def __init__(self, faults: Faults, kinds: Sequence[str]) -> None:
        self._kinds = kinds
        self._troubles: set[str] = set()
        self.fired: Counter[str] = Counter()
        self._faults = faults
        self._world = faults.world
        self._pending: list[Pending] = []
        self._last_fired = 0.0
        chance = self._world.chance
        # The ends of calls are where most can go wrong.
        edges = [0, *(end - early for end in (EPOCHS[0] * STEPS_PER_EPOCH, STEPS) for early in (0, 1, 4))]
        steps = sorted(
            chance.choice([chance.choice(edges), chance.randrange(STEPS)]) for _ in range(chance.randint(1, 4))
        )
        self._bursts = [(step, chance.choices(kinds, k=chance.randint(1, 4))) for step in steps]
        self._world.on_point = self._pass
        self._world.on_trouble = self._hit_recovery

    @property
    def calm_seconds(self) -> float:
        return self._world.loop.time() - self._last_fired

    def reach(self, step: int) -> None:
        while self._bursts and self._bursts[0][0] <= step:
            self._arm(self._bursts.pop(0)[1])

    def _hit_recovery(self, reason: str) -> None:
        """Gives each kind of trouble one chance of a burst, so that rare kinds are hit as often as common ones."""
        chance = self._world.chance
        if self.fired and reason not in self._troubles:
            self._troubles.add(reason)
            if chance.random() < RECOVERY_CHANCE:
                self._arm(chance.choices(self._kinds, k=chance.randint(1, 2)), chance.choice(["api", "api", "send"]))

    def _arm(self, kinds: list[str], place: str | None = None) -> None:
        chance = self._world.chance
        place = place or chance.choice([*PLACES, "time"])
        self._pending.append(pending := Pending(kinds, place, chance.randint(1, PLACES.get(place, 1))))
        seconds = chance.expovariate(1 / 3) if place == "time" else TIMEOUT_SECONDS
        self._world.loop.call_later(seconds, self._fire, pending, None)

    def _pass(self, place: str, worker: int | None) -> None:
        for pending in self._pending:
            pending.countdown -= pending.place == place
            if pending.countdown <= 0:
                return self._fire(pending, worker)

    def _fire(self, pending: Pending, worker: int | None) -> None:
        if pending not in self._pending:
            return
        self._pending.remove(pending)
        cluster, chance = self._faults.cluster, self._world.chance
        if cluster.job.status.finished:
            return
        if not cluster.running:
            return self._arm(pending.kinds)
        # The target is mostly the worker that is at that place, and otherwise the chief or any worker.
        wishes = [worker, worker, worker, cluster.job.status.membership.chief, chance.choice(cluster.running)]
        target = chance.choice([wish for wish in wishes if wish in cluster.running])
        kind, *rest = pending.kinds
        self.fired[kind] += 1
        self._last_fired = self._world.loop.time()
        before_its_effects = len(self._world.trace)
        self._world.note(f"FAULT {kind}: {getattr(self._faults, kind)(target)}")
        self._world.trace.insert(before_its_effects, self._world.trace.pop())
        if rest:
            self._arm(rest)
