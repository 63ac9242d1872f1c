"""Where `vf.output_dir()` lies on a worker's own disk, when it is not on the job's volume."""

import os
import tempfile
from pathlib import Path


def unstored_output() -> Path:
    """Makes `output` in the working directory, or a temporary folder if the working directory is read-only."""
    path = Path("output").absolute()
    if os.access(path if path.exists() else path.parent, os.W_OK):
        path.mkdir(exist_ok=True)
        return path
    return private_output()


def private_output() -> Path:
    """Makes a temporary folder that no other worker uses."""
    return Path(tempfile.mkdtemp(prefix="virtualflow-output-"))
