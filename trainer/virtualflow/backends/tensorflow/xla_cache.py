"""Has XLA keep its programs in the folder that a local job gives each worker, where those of the others lie ready."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from virtualflow_api.messages import COMPILED_PROGRAMS

_FLAGS = "TF_XLA_FLAGS"
_LINK = "xla-cache"


@contextlib.contextmanager
def announcing(address: str) -> Iterator[None]:
    """Surrounds TensorFlow's first look at its devices, at which it reads its flags once and for all."""
    given = os.environ.get(_FLAGS)
    # XLA's key for a program does not name the GPU's model. And flags that do not begin with a dash name a file.
    is_possible = "," not in os.environ.get("CUDA_VISIBLE_DEVICES", "") and (given or "-").lstrip().startswith("-")
    if not (is_possible and re.fullmatch(r"/[^']*", address) and Path(address, COMPILED_PROGRAMS).is_dir()):
        yield
        return
    os.environ[_FLAGS] = f"--tf_xla_persistent_cache_directory='{address}/{_LINK}' {given or ''}"  # The last counts.
    try:
        yield
    finally:
        del os.environ[_FLAGS]
        os.environ.update({} if given is None else {_FLAGS: given})


def choose(address: str, kind: str) -> None:
    """Points XLA to the programs of those workers that are of this kind, which covers the hardware and the settings."""
    with contextlib.suppress(OSError):  # Without the link, XLA makes a folder in its place.
        if os.path.isabs(address):
            (folder := Path(address, COMPILED_PROGRAMS, kind)).mkdir(exist_ok=True)
            Path(address, _LINK).symlink_to(folder)
