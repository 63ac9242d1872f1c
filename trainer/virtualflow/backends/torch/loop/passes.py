"""The iterator of a `vf.DataLoader`, which tells the running loop from where in the script each batch is asked for."""

import inspect
from collections.abc import Iterator
from typing import Any, Self

from virtualflow.backends.torch.loop import current
from virtualflow.core import runtime
from virtualflow.core.errors import FatalError
from virtualflow.core.state.for_statement import ForStatement, Site


class Pass:
    """One pass over a loader.

    It leads if a `for` statement reads it that a newcomer can enter midway. Each of its batches then begins an
    iteration. The batches of any other pass belong to the iteration under way.
    """

    def __init__(self, loader: Any, made: Site) -> None:
        self.loader, self.made = loader, made
        self.role = ""
        """Its name among the call's data positions, from its first batch on."""
        self.number = 0
        """A leading pass is numbered among its epoch's passes, and any other among the iterators in its role."""
        self.count = 0
        """How many batches it has yielded."""
        self.has_ended = False
        self.statement: ForStatement | None = None
        """The statement that reads it, if it leads."""
        self.zipped = 0
        """How many other passes are zipped with it."""
        self.call: int | None = None
        """The `vf` call that reads it, if any."""
        self._alone: Iterator[Any] | None = None

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return True

    def __next__(self) -> Any:
        running, job = current.running, runtime.current()
        if running and self.call is None and not self._alone:
            self.call = job.calls
        if self.call != (job.calls if running else None) and not self.has_ended:
            raise FatalError(
                "An iterator of a vf.DataLoader is read both within a vf.epochs() loop and outside it, where a worker "
                "that joins later would be at another batch. Call iter(loader) again."
            )
        if running:
            return running.next_batch(self, inspect.currentframe().f_back)  # type: ignore[union-attr, arg-type]
        self._alone = self._alone or (iter(()) if self.has_ended else self.loader.outside_loop())
        return next(self._alone)

    def __del__(self) -> None:
        if self.statement and current.running:
            current.running.note_dropped(self)

    def state_dict(self) -> dict[str, Any]:
        """With this, an iterator that the script keeps in a variable reaches a newcomer."""
        return {name: getattr(self, name) for name in ("role", "number", "count", "has_ended", "call")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, value)
