"""What a job takes from the user's machine: the folder of code and the requirements."""

import difflib
import os
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from virtualflow_api.workspace import MAX_INLINE_BYTES
from virtualflow_cli import frameworks
from virtualflow_cli.remote import code_archive, requirements_file
from virtualflow_cli.remote.connection import ClusterError

_IMPORT = re.compile(
    rb"^\s*(?:import|from) +virtualflow\b(?P<torch>\.torch| +import +torch)?",
    re.MULTILINE,
)
_PRIVATE_KEY = re.compile(rb"(PRIVATE KEY-----(\s|\\[rn])+|client-key-data\W+)[A-Za-z0-9+/]{40}")
"""This finds a key in a PEM file, in a cloud's JSON and in a kubeconfig, but not code that only speaks of one."""
_CREDENTIALS = re.compile(
    r"(^|/)(\.(netrc|pypirc|git-credentials|aws/credentials|kube/config|docker/config\.json)"
    r"|\.env\.(?!example|sample|template)[^/]+|kaggle\.json)$"
)
SEARCHED_BYTES = 1 << 16


class Code(NamedTuple):
    """The code as it is sent. A job that has only requirements has an archive with no files."""

    archive: bytes
    files: list[str]
    requirements: bytes | None
    framework: str
    """The module of the framework that the script seems to use."""

    @property
    def needs_a_pod(self) -> bool:
        """Whether a pod must prepare it, since it cannot go into a Secret as it is."""
        return self.requirements is not None or len(self.archive) > MAX_INLINE_BYTES


def script_of(command: Sequence[str]) -> str:
    """Returns the path of the script that a command runs, or else its program."""
    words = list(map(str, command)) or [""]
    for before, word in zip(["", *words], words, strict=False):
        if before == "-m":
            return f"{word.replace('.', '/')}.py"
        if word.endswith((".py", ".sh")):
            return word
    return words[0]


def collect(
    folder: Path | None, requirements: str | os.PathLike[str] | None, command: Sequence[str], has_image: bool
) -> Code | None:
    """Packs the code, if there is any. A job on the install's image takes the current folder by default."""
    script = script_of(command)
    is_in_the_image = script.startswith("/") and not os.path.exists(script)
    if is_default := folder is None and not has_image and not is_in_the_image:
        if Path.home().is_relative_to(folder := Path.cwd()):
            fact = f"The code would be all of {folder}, with any keys that are kept there."
            raise ClusterError(f"{fact} Go to the script's own folder, or give --code.", 0)
        if script.startswith("/") and script.endswith(".py"):
            raise ClusterError(f"The pod has no {script}. Give the script's path from the current folder.", 0)
    path = requirements_file.find(requirements, folder)
    wanted = data if path and requirements_file.lines_of(data := path.read_bytes()) else None
    if folder is None:
        return Code(code_archive.EMPTY, [], wanted, frameworks.TENSORFLOW.module) if wanted else None
    named = requirements_file.named_files(wanted or b"", Path(os.path.abspath(folder)))
    archive, files = code_archive.pack(folder, named)
    _require_script(command, folder, files)
    if is_default:
        _refuse_credentials(folder, files)
    return Code(archive, files, wanted, _framework(folder, files, posixpath.normpath(script)))


def _require_script(command: Sequence[str], folder: Path, files: list[str]) -> None:
    program, script, *_ = *map(str, command), "", ""
    is_sent = script.startswith("/") or posixpath.normpath(script) in files
    if program.startswith("python") and script.endswith(".py") and not is_sent:
        likely = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(script, files, 1))
        raise ClusterError(f"The command runs in {folder}, where {script} is missing or ignored.{likely}", 0)


def _refuse_credentials(folder: Path, files: list[str]) -> None:
    if found := [name for name in files if _CREDENTIALS.search(name) or _has_private_key(folder / name)]:
        names = ", ".join(found[:5]) + f" and {len(found) - 5} more" * (len(found) > 5)
        # A new .virtualflowignore would take the place of .gitignore, and so let even more through.
        rules = code_archive.IGNORE_FILE if (folder / code_archive.IGNORE_FILE).is_file() else ".gitignore"
        fact = f"The code would take keys or passwords to the cluster, in {names}."
        raise ClusterError(f"{fact} List them in {folder / rules}, or give --code . to send them.", 0)


def _has_private_key(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(_PRIVATE_KEY.search(file.read(SEARCHED_BYTES)))


def _framework(folder: Path, files: list[str], script: str) -> str:
    """Goes by how the script imports VirtualFlow, or if it does not, by the first of the other modules that does."""
    for name in sorted((name for name in files if name.endswith(".py")), key=lambda name: name != script):
        if imports := list(_IMPORT.finditer((folder / name).read_bytes())):
            return (frameworks.TORCH if any(each["torch"] for each in imports) else frameworks.TENSORFLOW).module
    return frameworks.TENSORFLOW.module
