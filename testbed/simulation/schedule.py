"""When faults strike: in bursts, each of which begins at some step and sets off its faults one after another."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from testbed.numpy_training.script import EPOCHS, STEPS
from testbed.numpy_training.tasks import STEPS_PER_EPOCH
from testbed.simulation.faults import KINDS, Faults

PLACES = {"line": 60, "send": 12, "stage": 5, "disk": 4, "api": 8, "chief": 1}
"""A fault can wait for up to so many of these: a lock or clock in a worker's code, a message that it sends, a change
of its stage, an access to storage, a half of a request to the API, or a chief that is about to save a file."""
PATIENCE_SECONDS = 20
"""It strikes anyway if they do not come."""
COMMON = ["kill", "evict", "resize", "slow_worker", "lose_messages", "compute_wrongly"]


@dataclass(eq=False)
class Pending:
    kinds: list[str]
    place: str
    countdown: int


class Schedule:
    def __init__(self, faults: Faults, kinds: Sequence[str] = ()) -> None:
        self.fired: Counter[str] = Counter()
        self._faults = faults
        self._world = faults.world
        self._pending: list[Pending] = []
        self._last_fired = 0.0
        chance = self._world.chance
        # Few kinds in each history, so that each comes often enough to meet itself and the others.
        kinds = sorted(kinds) or chance.sample(KINDS, chance.randint(1, 6)) + chance.sample(
            COMMON, chance.randint(0, 2)
        )
        # The ends of calls are where most can go wrong.
        edges = [0, *(end - early for end in (EPOCHS[0] * STEPS_PER_EPOCH, STEPS) for early in (0, 1, 4))]
        steps = sorted(
            chance.choice([chance.choice(edges), chance.randrange(STEPS)]) for _ in range(chance.randint(1, 4))
        )
        self._bursts = [(step, chance.choices(kinds, k=chance.randint(1, 4))) for step in steps]
        self._world.on_point = self._pass

    @property
    def calm_seconds(self) -> float:
        return self._world.loop.time() - self._last_fired

    def reach(self, step: int) -> None:
        while self._bursts and self._bursts[0][0] <= step:
            self._arm(self._bursts.pop(0)[1])

    def _arm(self, kinds: list[str]) -> None:
        chance = self._world.chance
        place = chance.choice([*PLACES, "time"])
        self._pending.append(pending := Pending(kinds, place, chance.randint(1, PLACES.get(place, 1))))
        seconds = chance.expovariate(1 / 3) if place == "time" else PATIENCE_SECONDS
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
        # Mostly the worker that is at that place, and otherwise the chief or any.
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
