"""Which epochs a `vf.fit` runs, how long they are, and after which of them it validates."""

from collections.abc import Collection, Container
from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    """The arguments of `vf.fit` that say how many steps it runs."""

    epochs: range
    steps_per_epoch: int | None
    validation_steps: int | None
    validation_freq: int | Container[int]

    @property
    def fingerprint(self) -> dict[str, str]:
        every = self.validation_freq
        listed = sorted(map(int, every)) if isinstance(every, Collection) else "custom"
        return {
            "epochs": f"{self.epochs.start} to {self.epochs.stop}",
            "steps_per_epoch": str(self.steps_per_epoch),
            "validation_steps": str(self.validation_steps),
            "validation_freq": str(every if isinstance(every, int) else listed),
        }

    def validates(self, epoch: int) -> bool:
        every = self.validation_freq
        return (epoch + 1) % every == 0 if isinstance(every, int) else epoch + 1 in every
