"""The frameworks that have a back end, as the commands know them without importing any."""

import importlib.util
from pathlib import Path
from typing import NamedTuple

from virtualflow_cli.errors import UserError


class Framework(NamedTuple):
    """One framework. `module` also names its scripts in `demo/` and `doctor/`."""

    module: str
    title: str
    weights_suffix: str
    """The end of the name of the file that `virtualflow export` writes."""
    install: str


TENSORFLOW = Framework("tensorflow", "TensorFlow", ".weights.h5", "pip install .")
TORCH = Framework("torch", "PyTorch", ".safetensors", "pip install './core[torch]'")
FRAMEWORKS = TENSORFLOW, TORCH


def installed(only: str | None = None) -> list[Framework]:
    """Returns the installed frameworks, or just the one with this module. Raises `UserError` if that leaves none."""
    wanted = [each for each in FRAMEWORKS if only in (None, each.module)]
    if found := [each for each in wanted if importlib.util.find_spec(each.module)]:
        return found
    cures = " or ".join(f"`{each.install}` for {each.title}" for each in wanted)
    lacking = " and no ".join(each.title for each in wanted)
    raise UserError(f"This command trains, and this environment has no {lacking}. In VirtualFlow's clone, run {cures}.")


def of_weights_file(path: Path) -> Framework:
    """Returns the framework that reads a weights file of this name. Raises `UserError` if there is none."""
    for each in FRAMEWORKS:
        if path.name.endswith(each.weights_suffix):
            return each
    choices = ", or ".join(f"in {each.weights_suffix} for {each.title}" for each in FRAMEWORKS)
    raise UserError(f"A weights file's name must end {choices}, but got {path}.")
