"""Installs a job's requirements into a virtual environment that lies over the image's own packages.

So it needs no right to write to the image, and pip fetches only what the image lacks.
"""

import hashlib
import importlib.metadata
import importlib.util
import json
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
import venv
from collections.abc import Iterable, Sequence
from pathlib import Path
from urllib.parse import urlsplit

from virtualflow_api import __version__
from virtualflow_api.workspace import CHECKSUMS, ENVIRONMENT

OURS = ("virtualflow", "virtualflow-core")
TENSORFLOWS = ("tensorflow", "tensorflow-cpu")
"""A requirement of either is met by whichever the image has, since they are the same module."""
FIXED = re.compile("tensorflow(-cpu)?|torch|nvidia-.*")
"""The packages that keep the image's version, because they were built for its hardware and for each other."""
MODULES = ("virtualflow", "tensorflow", "torch")
REQUIREMENTS = ".virtualflow-requirements.txt"
"""The requirements are copied to the top of the workspace, so that pip finds all their paths from there."""
MAX_LINES = 40
_PROGRESS = re.compile(
    r"\s*(Requirement already|Collecting|Downloading|Using cached|Processing|Looking in|INFO:|WARNING: Retry|$)"
)

Packages = dict[str, importlib.metadata.Distribution]


class CannotInstall(Exception):
    """The requirements cannot be met, or would break the image. The message has the cause."""


def create(workspace: Path) -> None:
    """Makes the workspace's environment, or completes one whose packages have been unpacked."""
    venv.create(workspace / ENVIRONMENT, symlinks=True)
    images = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
    (_site(workspace) / "zz-image.pth").write_text(f"import site; list(map(site.addsitedir, {images!a}))\n")


def install(workspace: Path, requirements: bytes, index: str | None, preferred: Sequence[str] = ()) -> list[str]:
    """Installs the requirements, at the `preferred` versions if they allow that. Returns what pip warns of."""
    image = _by_name(importlib.metadata.distributions())
    create(workspace)
    (workspace / REQUIREMENTS).write_bytes(requirements)
    with tempfile.TemporaryDirectory() as scratch:
        _declare_needs(Path(scratch), image)
        (earlier := Path(scratch, "earlier.txt")).write_text("\n".join(preferred))
        variables = _defaults_for_pip(index) | os.environ
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [scratch, os.environ.get("PYTHONPATH")]))
        pip = ["-m", "pip", "install", "--no-input", "--disable-pip-version-check", "--progress-bar=off"]
        pip += ["-r", REQUIREMENTS, f"virtualflow=={__version__}"]
        for constraints in [["-c", str(earlier)]] * bool(preferred) + [[]]:
            if (done := _python(workspace, [*pip, *constraints], variables)).returncode == 0:
                break
        else:
            raise CannotInstall(_explain(done.stdout, image))
    (workspace / REQUIREMENTS).unlink()
    own = installed(workspace)
    _check_image(workspace, {name: image[name].version for name in own if name in image})
    checksums = {name: f"{package.version} {_checksum(package)}" for name, package in own.items()}
    (workspace / ENVIRONMENT / CHECKSUMS).write_text(json.dumps(checksums))
    return re.findall(r"^\S+ \S+ requires .*, but you have .* which is incompatible\.$", done.stdout, re.MULTILINE)


def installed(workspace: Path) -> Packages:
    """Returns the packages in the workspace's environment, without the image's."""
    return _by_name(importlib.metadata.distributions(path=[str(_site(workspace))]))


def _defaults_for_pip(index: str | None) -> dict[str, str]:
    """pip would pass over an index without TLS, but an administrator who sets one means it."""
    trusted = urlsplit(index).netloc if index and index.startswith("http:") else None
    defaults = {"PIP_RETRIES": "2", "PIP_INDEX_URL": index, "PIP_TRUSTED_HOST": trusted}
    return {name: value for name, value in defaults.items() if value}


def _declare_needs(folder: Path, image: Packages) -> None:
    """Writes metadata by which pip takes VirtualFlow to need just what the image has for it.

    pip heeds an installed package's needs only if that package is asked for. VirtualFlow's real metadata will not do,
    because an image leaves out what only the operator and the command need.
    """
    fixed = {name: package.version for name, package in image.items() if FIXED.fullmatch(name)}
    twins = {
        name: fixed[real] for name, real in (TENSORFLOWS, TENSORFLOWS[::-1]) if real in fixed and name not in fixed
    }
    needs = [f"{name}=={version}" for name, version in (fixed | twins).items()]
    for text in (text for name in OURS if name in image for text in image[name].requires or []):
        need, _, marker = text.partition(";")
        name = _canonical(re.split(r"[^\w.-]", need)[0])
        if name in image and name not in fixed and "dev" not in marker:
            needs.append(need)
    for name, version in (dict.fromkeys(OURS, __version__) | twins).items():
        requires = needs if name in OURS else []
        (info := folder / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
        lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        (info / "METADATA").write_text("\n".join(lines + [f"Requires-Dist: {each}" for each in requires]))


def _check_image(workspace: Path, replaced: dict[str, str]) -> None:
    """Raises `CannotInstall` if the new packages hide VirtualFlow or a framework, or keep one from being imported."""
    modules = [name for name in MODULES if importlib.util.find_spec(name)]
    for name in modules:
        if (_site(workspace) / name / "__init__.py").exists():
            raise CannotInstall(f"They would replace the image's own {name}. Leave that out, or use another image.")
    if not replaced:
        return
    done = _python(workspace, ["-c", f"import {', '.join(modules)}, virtualflow.core.runtime"], dict(os.environ))
    if done.returncode:
        names = ", ".join(f"{name} {version}" for name, version in replaced.items())
        cause = "\n".join(done.stdout.splitlines()[-5:]) or f"Python ended with the code {done.returncode}."
        raise CannotInstall(f"They replace the image's {names}, which breaks {' or '.join(modules)}:\n{cause}")


def _explain(output: str, image: Packages) -> str:
    """Returns pip's output without its progress, and with what the user cannot see from there."""
    lines = [line for line in output.splitlines() if not _PROGRESS.match(line)][-MAX_LINES:]
    retries = re.findall(r"^WARNING: Retrying .* after connection broken by (.*)", output, re.MULTILINE)
    text = "\n".join([f"pip cannot reach the index: {cause}" for cause in retries[-1:]] + lines)
    fixed = [f"{name} {image[name].version}" for name in (*TENSORFLOWS, "torch") if name in image]
    has = ", ".join([f"Python {sysconfig.get_python_version()}", *fixed, f"virtualflow {__version__}"])
    return f"{text.replace(REQUIREMENTS, 'the requirements')}\nThe image has {has}, which requirements cannot change."


def _python(workspace: Path, arguments: list[str], variables: dict[str, str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [workspace / ENVIRONMENT / "bin/python", "-P", *arguments],  # With -P, no file of the code hides a module.
        cwd=workspace,
        env=variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )


def _checksum(package: importlib.metadata.Distribution) -> str:
    """Covers the Python source, which a user's own package may change under one version. Compiled files vary."""
    sources = sorted(f"{file} {file.hash.value}" for file in package.files or [] if file.hash and file.suffix == ".py")
    return hashlib.sha256("\n".join(sources).encode()).hexdigest()[:8]


def _site(workspace: Path) -> Path:
    return Path(sysconfig.get_path("purelib", "venv", {"base": str(workspace / ENVIRONMENT)}))


def _by_name(packages: Iterable[importlib.metadata.Distribution]) -> Packages:
    """Returns the packages by name. If two have the same name, it keeps the first, as an import does."""
    return dict(sorted({_canonical(each.name): each for each in reversed(list(packages)) if each.name}.items()))


def _canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()
