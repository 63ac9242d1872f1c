"""Reads a worker's `Outcome` from its termination message.

The kubelet keeps only the start of that message: 12,288 bytes divided by the pod's containers. Webhooks and
`kubectl debug` add containers, so no worker can know its share. An outcome therefore has its most important fields
first, and is read as far as it goes.
"""

import contextlib
from typing import Any

from pydantic import ValidationError
from pydantic_core import from_json

from virtualflow_api.messages import PROTOCOL, Outcome, Verdict

IN_EVERY_PROTOCOL = ("protocol", "verdict", "reason", "message")


def read_outcome(text: str) -> Outcome | None:
    """Returns the outcome in a termination message, or None if that is any other text, such as the end of a log."""
    try:
        fields = _parse(text)
    except ValueError:
        return None
    if not isinstance(fields, dict):
        return None
    with contextlib.suppress(ValidationError):
        return Outcome.model_validate(fields)
    if not isinstance(protocol := fields.get("protocol"), int) or protocol == PROTOCOL:
        return None
    with contextlib.suppress(ValidationError):
        return Outcome.model_validate({name: fields[name] for name in IN_EVERY_PROTOCOL if name in fields})
    return Outcome(verdict=Verdict.CRASHED, message=f"The operator cannot read an outcome of protocol {protocol}.")


def _parse(text: str) -> Any:
    with contextlib.suppress(ValueError):
        return from_json(text)
    # A number at the very end may have lost digits. A string that does not end is left out by the parser.
    text = text.rstrip("0123456789.eE+-") if text.startswith("{") else ""
    fields = from_json(text, allow_partial=True)
    if "message" not in fields:
        whole_words = text.rpartition(" ")[0]
        start = from_json(f'{whole_words}"', allow_partial=True).get("message", "") if whole_words else ""
        fields["message"] = f"{start} [cut by the kubelet]\n{fields.get('error', '')}".strip()
    if isinstance(progress := fields.get("progress"), dict) and "step" not in progress:
        del fields["progress"]
    if isinstance(spikes := fields.get("spikes"), list):
        del spikes[-1:]
    return fields
