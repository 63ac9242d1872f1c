"""The errors that several of the core's packages raise or catch."""

WEIGHTS_MISMATCH = "WeightsMismatch"


class FatalError(ValueError):
    """A mistake that starting the worker again would not cure, so the job does not retry."""

    def __init__(self, message: str, reason: str = "InvalidScript") -> None:
        super().__init__(message)
        self.reason = reason


class EngineError(Exception):
    """A transfer failed or was aborted. The engine is of no use until it is formed again."""


def printable(text: str) -> str:
    """Escapes what UTF-8 cannot encode, which file names may contain."""
    return text.encode(errors="backslashreplace").decode()


def data_mismatch(finding: str) -> FatalError:
    """Returns the error for workers whose data differ. `finding` continues the words "The workers'"."""
    return FatalError(
        f"The workers' {finding}, and every worker must see the same. Sort file lists (sorted(os.listdir(...))), "
        "seed every shuffle and random generator, and do not read the dataset in chief-only code.",
        "DataMismatch",
    )


def out_of_step(finding: str) -> FatalError:
    """Returns the error for workers whose scripts have taken different branches. `finding` says how that has shown."""
    return FatalError(
        f"{finding}. Decide on `break`, `continue` and evaluations by what all workers have alike, such as the step or "
        "a result of vf.evaluate, and not by a clock, a file or vf.is_chief()."
    )
