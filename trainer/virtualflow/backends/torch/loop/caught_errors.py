"""Refusing a loop that catches an error of `vf.backward`, `vf.evaluate` or a loader, and goes on."""

from types import TracebackType

from virtualflow.core.errors import FatalError


class SharedWork:
    """Surrounds work of which each worker does only a part, so that an error in it may come on one worker alone.

    A loop that survived the error would skip the rest of the step on that worker only. One that catches every
    `Exception` would also hide our own refusals, and train on nothing. So all further work raises an error.
    """

    def __init__(self, line: str) -> None:
        self._line = line
        self._error: Exception | None = None

    def __enter__(self) -> None:
        self.refuse_if_caught()

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if isinstance(error, Exception) and not isinstance(error, StopIteration):
            self._error = error

    def refuse_if_caught(self) -> None:
        """Raises `FatalError` if earlier work has raised an error. Call it wherever the loop goes on or ends well."""
        if isinstance(error := self._error, FatalError):
            raise error
        if error:
            raise FatalError(
                f"{self._line}: The loop has caught {error!r} from vf.backward, vf.evaluate or a loader. Only the "
                "worker that has the rows at fault gets such an error, so the others would not skip the step. Remove "
                "the `try`. Replace bad examples in the dataset, and use more virtual nodes if memory runs out."
            ) from error
