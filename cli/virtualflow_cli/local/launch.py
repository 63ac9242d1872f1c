"""Makes a container's command line and environment as the kubelet would, within what Linux can pass on."""

import os
import re
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from virtualflow_cli.errors import UserError

MAX_STRING_BYTES = (128 << 10) - 1
"""One argument or one NAME=value may be this long. It is the kernel's MAX_ARG_STRLEN, less the NUL."""
MAX_TOTAL_BYTES = min(os.sysconf("SC_ARG_MAX"), 6 << 20)
_OUR_BYTES = 8192
"""This much is kept free for the variables that VirtualFlow itself gives a worker."""
_OVERHEAD_BYTES = 9
"""Each string also costs a NUL and a pointer."""
_REFERENCE = re.compile(r"\$\$|\$\(([^)]+)\)")


def launch_settings(container: dict[str, Any]) -> tuple[list[str], dict[str, str]]:
    """Returns the container's command, and this process's environment with the container's variables added.

    Raises `UserError` if no process could be started with them.
    """
    own: dict[str, str] = {}
    total = 0
    for variable in container.get("env") or []:
        name, what = variable["name"], f"env {variable['name'][:80]}"
        if "=" in name:
            raise UserError(f"The trainer's {what} has = in its name. Write it as {{name: NAME, value: VALUE}}.")
        if "valueFrom" in variable and name not in os.environ:
            raise UserError(f"{name} takes its value from the cluster. Set it in the environment here.")
        own[name] = os.environ[name] if "valueFrom" in variable else _expand(variable.get("value") or "", own, what)
        total = _count(total, f"{name}={own[name]}", what)
    command = []
    for field in ("command", "args"):
        for index, word in enumerate(container.get(field) or []):
            command.append(_expand(word, own, f"{field}[{index}]"))
            total = _count(total, command[-1], f"{field}[{index}]")
    # This makes `python` the one that has VirtualFlow, even if its environment was not activated.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    defaults = {"PYTHONUNBUFFERED": "1", "TF_CPP_MIN_LOG_LEVEL": "3", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
    environment = {**defaults, **os.environ, "PATH": path, **own}
    for name in environment.keys() - own.keys():
        total = _count(total, f"{name}={environment[name]}", f"inherited variable {name[:80]}")
    return command, environment


def require_program(program: str, directory: str | None, environment: Mapping[str, str]) -> None:
    path = os.path.join(directory or "", program) if os.sep in program else program
    if not shutil.which(path, path=environment["PATH"]):
        raise UserError(f"{program} is not a program that can be run. To run a script, write: python SCRIPT")


def _expand(text: str, variables: Mapping[str, str], what: str) -> str:
    """Expands each $(NAME). It gives up once the result is too long, since values can grow exponentially."""
    inserted = 0

    def replace(match: re.Match[str]) -> str:
        nonlocal inserted
        value = variables.get(match[1], match[0]) if match[1] else "$"
        if (inserted := inserted + len(value)) > MAX_STRING_BYTES:
            raise _too_long(what)
        return value

    # After the last bracket, the pattern would search to the end once for each `$(`.
    head, bracket, tail = text.rpartition(")")
    return _REFERENCE.sub(replace, head + bracket) + tail.replace("$$", "$")


def _count(total: int, text: str, what: str) -> int:
    """Returns the total with one more string, if a process can be given it."""
    try:
        data = os.fsencode(text)
    except UnicodeEncodeError as error:
        raise UserError(
            f"The trainer's {what} has {text[error.start]!a}, which {error.encoding} cannot encode. Remove it."
        ) from None
    if b"\0" in data:
        raise UserError(f"The trainer's {what} has a NUL character, which no process can be given. Remove it.")
    if len(data) > MAX_STRING_BYTES:
        raise _too_long(what)
    total += len(data) + _OVERHEAD_BYTES
    if total > MAX_TOTAL_BYTES - _OUR_BYTES:
        raise UserError(
            f"With each $(NAME) expanded, the trainer's command and environment have more than "
            f"{MAX_TOTAL_BYTES - _OUR_BYTES} bytes together, the most that a worker can be given here. "
            "Pass large values in files."
        )
    return total


def _too_long(what: str) -> UserError:
    return UserError(
        f"With each $(NAME) expanded, the trainer's {what} has more than {MAX_STRING_BYTES} bytes, the most that "
        "Linux allows in one variable or argument. Pass large values in files."
    )
