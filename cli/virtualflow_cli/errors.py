"""The error that the commands report to their user, and the wording of a failed validation."""

from typing import TYPE_CHECKING, Any

from virtualflow_cli.plain_text import with_margin

if TYPE_CHECKING:  # `virtualflow --help` imports this module, and need not wait for pydantic.
    from pydantic import ValidationError

INTERRUPTED = 130
"""A command exits with this code after Ctrl-C."""


class UserError(Exception):
    """A problem that the user can mend. The command prints the message, which says how, and exits with code 2."""

    def __str__(self) -> str:
        return with_margin(super().__str__())  # The message may quote a manifest or a path.


class ClusterError(UserError):
    """A request that was refused, or a cluster that cannot be reached. Its message says why."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code
        """This is the HTTP status. It is None if the cluster gave no answer, and 0 if no request was at fault."""

    @property
    def may_pass(self) -> bool:
        return self.code is None or self.code == 429 or self.code >= 500


def explain(error: "ValidationError") -> str:
    """Returns a line for each of the first ten problems, with the field and the value that it was given."""

    def line(problem: Any) -> str:
        if problem["type"] == "value_error":
            return str(problem["ctx"]["error"])
        given = "" if problem["type"] == "missing" else f" (got {repr(problem['input'])[:80]})"
        return f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}{given}"

    return "\n".join(map(line, error.errors()[:10]))
