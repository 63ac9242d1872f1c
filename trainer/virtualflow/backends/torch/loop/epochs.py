"""`vf.epochs`."""

import contextlib
import functools
import inspect
from collections.abc import Iterator, Sequence
from typing import Any, Self

from virtualflow.backends.torch.loop import current
from virtualflow.backends.torch.loop.driver import Driver
from virtualflow.core import runtime
from virtualflow.core.errors import FatalError
from virtualflow.core.internals.frames import before_next_statement
from virtualflow.core.state.for_statement import ForStatement, Site


def epochs(n: int, state: Any = ()) -> "Epochs":
    """Like `range(n)`. A newcomer starts in the epoch and at the batch where the group is.

    `state` lists what the loop trains: modules, optimizers, schedulers, and whatever `vf.track` takes. Other modules
    and optimizers that the loop uses are carried too, and so are the variables that it changes. Leave the loop early
    with `break`, on a condition that is the same on all workers.
    """
    if isinstance(n, bool) or not hasattr(n, "__index__") or n < 0:
        raise FatalError(f"The number of epochs is {n!r}. Pass a whole number of at least 0.")
    named = state if isinstance(state, list | tuple) else [state]
    return Epochs(int(n), [each for each in named if each is not None])


class Epochs:
    """The epochs of a training loop. Each `for` statement over them is one `vf` call."""

    def __init__(self, count: int, state: Sequence[Any]) -> None:
        self._count, self._state = count, state

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[int]:
        return _Iterator(self._count, self._state, Site.of(inspect.currentframe().f_back))  # type: ignore[union-attr, arg-type]


class _Iterator:
    """It is no generator, because Python ignores the errors of one that `break` closes, and tells it of no error."""

    def __init__(self, count: int, state: Sequence[Any], made: Site) -> None:
        self._count, self._state, self._made = count, state, made
        self._loop: ForStatement | None = None
        self._driver: Driver | None = None
        self._yielded = 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> int:
        if self._loop is None:
            self._loop = ForStatement(inspect.currentframe().f_back)  # type: ignore[union-attr, arg-type]
            self._driver = self._open(self._loop)
        if not (driver := self._driver):
            raise StopIteration
        self._driver = None
        try:
            epoch = driver.next_epoch()
        except BaseException as error:
            driver.fail(error)
            raise
        if epoch is None:
            raise StopIteration
        self._loop.skip(self, self._made, epoch - self._yielded)
        self._driver, self._yielded = driver, epoch + 1
        return epoch

    def __del__(self) -> None:
        if (driver := self._driver) and self._loop:
            is_unwinding = self._loop.is_unwinding()
            if self._loop.is_running():
                before_next_statement(self._loop.frame, is_unwinding, functools.partial(_leave, driver, is_unwinding))

    def _open(self, loop: ForStatement) -> Driver:
        job = runtime.current()
        if current.running or job.busy:
            raise FatalError(f"{loop.line}: vf.epochs() is used within another. Use range() for the inner loop.")
        if obstacle := loop.obstacle(self, self._made, may_be_kept=False):
            raise FatalError(
                f"{loop.line}: The epochs come through {obstacle}, where a new worker cannot start midway. Write "
                "`for epoch in vf.epochs(...)`, with enumerate or tqdm if you like."
            )
        if explanation := loop.source_obstacle():
            raise FatalError(f"{loop.line}: {explanation}")
        if job.probe:
            job.probe.count_fit()
        return Driver(min(self._count, job.probe.epochs) if job.probe else self._count, self._state, loop)


def _leave(driver: Driver, is_unwinding: bool, error: BaseException | None) -> None:
    if is_unwinding and (error is None or isinstance(error, SystemExit)):
        # An error that ends the script is reported in its own right, so this one shows only after an exit.
        with contextlib.suppress(FatalError):
            driver.fail(FatalError("The script has exited within its vf.epochs() loop. Leave the loop with `break`."))
    else:
        driver.leave(error)
