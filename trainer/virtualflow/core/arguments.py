"""Checks of the arguments that every back end's public functions take."""

from typing import Any

from virtualflow.core.errors import FatalError
from virtualflow_api.messages import MAX_VIRTUAL_NODES


def positive(name: str, value: Any) -> int | None:
    """Returns an argument as an int, or None if it is None. Raises `FatalError` unless it is at least 1."""
    if value is None:
        return None
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise FatalError(f"{name} is {value!r}. Pass a whole number of at least 1.")
    return int(value)


def agreed(name: str, given: Any, field: str, of_job: int | None) -> int | None:
    """Returns a setting that the script gives as `name`, or the job as `field`. If both give it, they must agree."""
    value = positive(name, given)
    if name == "virtual_nodes" and value and value > MAX_VIRTUAL_NODES:
        raise FatalError(f"virtual_nodes is {value}, and the most is {MAX_VIRTUAL_NODES}. Use fewer.")
    if value and of_job and value != of_job:
        raise FatalError(
            f"The script has {name}={value}, but the job has {field}: {of_job}. Remove one, or match them."
        )
    return value or of_job
