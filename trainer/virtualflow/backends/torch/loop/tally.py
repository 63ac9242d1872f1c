"""What the calls of `vf.backward` in one step amount to, for the job's status, its records and replays."""

import torch

from virtualflow.backends.torch.data.batch import Batch
from virtualflow.backends.torch.internals.autograd import version_of


class Tally:
    """The loss of a step's last update, which is the sum over the calls that have accumulated its gradient."""

    def __init__(self) -> None:
        self.loss: torch.Tensor | None = None
        self.accumulates = False
        """Whether the latest call adds to the gradient of the one before it."""
        self.has_new_rows = False
        """Whether the latest call has another batch than the one before it."""
        self._batch: Batch | None = None
        self._trained: dict[str, torch.Tensor] = {}
        self._marked: tuple[torch.Tensor, object] | None = None
        """A parameter to which the last call gave a gradient, and its mark then."""

    def begin(self, batch: Batch) -> None:
        self.accumulates = self._marked is not None and _mark(self._marked[0]) == self._marked[1]
        self.has_new_rows = self._batch is None or not batch.has_rows_of(self._batch)
        self._batch = batch

    def add(self, loss: torch.Tensor, trained: dict[str, torch.Tensor]) -> None:
        """Takes a call's loss, and the parameters to which it has given gradients."""
        self.loss = loss + self.loss.to(loss.device) if self.accumulates and self.loss is not None else loss.clone()
        self._marked = next(((each, _mark(each)) for each in trained.values() if each.grad is not None), None)
        self._trained = self._trained | trained if self.accumulates else trained

    def accumulated(self) -> list[tuple[str, torch.Tensor]]:
        """Returns the named gradients that several calls have added up, or nothing if the latest stands alone."""
        if not self.accumulates:
            return []
        return [(name, each.grad) for name, each in self._trained.items() if each.grad is not None]


def _mark(parameter: torch.Tensor) -> object:
    """Returns something that an optimizer's `step` or `zero_grad` changes."""
    return version_of(parameter), None if parameter.grad is None else version_of(parameter.grad)
