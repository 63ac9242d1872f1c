"""Messages between workers and the operator. It is harsher than TCP: any message may overtake another."""

from collections import Counter
from collections.abc import Callable

from testbed.simulation.world import World

OPERATOR = -1


class Network:
    """Delivers each message after a random delay. Faults change its attributes."""

    def __init__(self, world: World) -> None:
        self.loss = self.lateness = self.repetition = 0.0
        """The chances that a message is lost, late or repeated."""
        self.to_lose = 0
        """So many of the next messages between workers are lost."""
        self.cuts: list[tuple[int | None, int | None]] = []
        """Nothing gets through from these senders to these receivers. None stands for anyone."""
        self.mishaps: Counter[str] = Counter()
        self._world = world

    def send(self, sender: int, receiver: int, deliver: Callable[[], object]) -> None:
        chance = self._world.chance
        if any(start in (sender, None) and end in (receiver, None) for start, end in self.cuts):
            self.mishaps["message cut off"] += 1
        elif self.to_lose and OPERATOR not in (sender, receiver):
            self.to_lose -= 1
            self._note("message lost", sender, receiver)
        elif self.loss and chance.random() < self.loss:
            self._note("message lost", sender, receiver)
        elif self.lateness and chance.random() < self.lateness:
            self._note("message late", sender, receiver)
            self._world.loop.call_later(chance.expovariate(1 / 5), deliver)
        else:
            self._world.loop.call_later(chance.uniform(0.0002, 0.003), deliver)
            if self.repetition and chance.random() < self.repetition:
                self._note("message repeated", sender, receiver)
                self._world.loop.call_later(chance.expovariate(1 / 5), deliver)

    def _note(self, mishap: str, sender: int, receiver: int) -> None:
        self.mishaps[mishap] += 1
        self._world.note(f"{mishap}: from {name(sender)} to {name(receiver)}")


def name(party: int | None) -> str:
    return "anyone" if party is None else "the operator" if party == OPERATOR else f"worker {party}"
