"""Telling whether two workers, or a worker and a checkpoint, are training the same thing."""

import functools
import hashlib
import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from virtualflow.core.own_code import own_file
from virtualflow_api.workspace import CHECKSUMS

MAX_SHOWN = 60
STARTING_WEIGHTS = "weights before training"
"""`differences` leaves out entries whose name begins with this, since a running job may overwrite the weights' file."""


def of_script() -> dict[str, str]:
    try:
        script = Path(sys.modules["__main__"].__file__ or "").read_bytes()
    except (AttributeError, OSError):
        script = json.dumps(sys.orig_argv[1:]).encode()
    # Arguments are hashed because they may hold secrets, and differences are shown in the job's status.
    return {"script": _hash(script), "arguments": _hash(json.dumps(sys.argv[1:]).encode())} | _of_packages()


def _of_packages() -> dict[str, str]:
    """Returns the version and a checksum of each package that `virtualflow submit` installed for the job."""
    listed = Path(sys.prefix, CHECKSUMS)
    packages = json.loads(listed.read_bytes()) if listed.exists() else {}
    return {f"package {name}": value for name, value in packages.items()}


def of_modules() -> dict[str, str]:
    """Returns a hash of each of the script's own modules that is imported by now, as it was when first seen."""
    hashes = {name: _of_module(name) for name in list(sys.modules) if not name.startswith("__")}
    return {f"module {name}": value for name, value in hashes.items() if value}


@functools.cache
def _of_module(name: str) -> str | None:
    try:
        return _hash(Path(path).read_bytes()) if (path := own_file(name)) else None
    except OSError:
        return None


def differences(ours: Mapping[str, str], theirs: Mapping[str, str], sides: tuple[str, str] = ("here", "there")) -> str:
    """Names what differs, or returns "". An empty fingerprint matches any, and so does an entry that one side lacks."""

    def shown(name: str) -> str:
        short = max(len(ours[name]), len(theirs[name])) <= MAX_SHOWN
        return f"{name} ({ours[name]} {sides[0]}, {theirs[name]} {sides[1]})" if short else name

    return ", ".join(shown(name) for name in _differing(ours, theirs) if not name.startswith(STARTING_WEIGHTS))


def start_from_other_weights(ours: Mapping[str, str], theirs: Mapping[str, str]) -> bool:
    return any(name.startswith(STARTING_WEIGHTS) for name in _differing(ours, theirs))


def _differing(ours: Mapping[str, str], theirs: Mapping[str, str]) -> list[str]:
    return [name for name in ours if ours[name] != theirs.get(name, ours[name])]


def without_data(fingerprint: Mapping[str, str]) -> dict[str, str]:
    """Leaves out the checksums of the data's values, which a task names like `train data's labels`."""
    return {name: value for name, value in fingerprint.items() if " data's " not in name}


def differing_numerics(descriptions: Sequence[Mapping[str, str]]) -> list[str]:
    """Returns the names under which the descriptions are not all equal. Here a missing entry counts as empty."""
    names = dict.fromkeys(name for description in descriptions for name in description)
    return [name for name in names if len({description.get(name, "") for description in descriptions}) > 1]


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
