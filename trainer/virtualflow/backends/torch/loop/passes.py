"""One pass over a loader, which knows its place in the script's loop."""

from typing import Any, Self

from virtualflow.backends.torch.loop import current
from virtualflow.core import runtime
from virtualflow.core.internals.attributes import attach, attached
from virtualflow.core.streams import Stream


class Pass:
    """The iterator of a `vf.DataLoader`."""

    def __init__(self, loader: current.Loader) -> None:
        job, count = runtime.current(), attached(loader, "passes") or 0
        attach(loader, "passes", count + 1)
        self._batches = loader.batches(Stream((job.seed, job.calls, "data", count)), count, 0)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if running := current.running:
            running.next_iteration()  # type: ignore[attr-defined]
        return next(self._batches)
