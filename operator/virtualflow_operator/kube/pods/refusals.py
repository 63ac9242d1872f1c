"""Turns the reasons why a pod could not be made into messages that tell the job's owner what to do."""

import contextlib
from collections.abc import Iterator

from virtualflow_operator.control.backend import Refused
from virtualflow_operator.kube.client import Rejected, Unavailable
from virtualflow_operator.reconcile.view import Obstacle

MAX_MESSAGE = 1000


@contextlib.contextmanager
def malformed_template() -> Iterator[None]:
    try:
        yield
    except (TypeError, AttributeError, ValueError) as error:
        message = (
            "spec.template has a value of the wrong type. Check that env, ports, volumes and volumeMounts are lists "
            f"of objects, and that metadata, labels, annotations and resources are objects. ({error})"
        )
        raise Refused(Obstacle("InvalidTemplate", message[:MAX_MESSAGE])) from None


def over_quota(error: Rejected) -> bool:
    return error.code == 403 and any(words in str(error) for words in ("exceeded quota", "failed quota"))


def refusal(error: Rejected) -> Exception:
    message = str(error)[:MAX_MESSAGE]
    if error.code == 409:
        return Unavailable(message)  # Two requests raced to update a quota.
    if over_quota(error):
        cure = "Set these in spec.template" if "must specify" in message else "Raise the quota, or ask for less"
        return Refused(Obstacle("QuotaExceeded", f"{message}. {cure}."))
    if error.code in (400, 413, 422):
        return Refused(Obstacle("InvalidTemplate", f"{message}. Mend spec.template, and apply the job again."))
    return Refused(Obstacle("Forbidden", message))
