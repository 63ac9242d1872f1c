"""Where AutoGraph writes the source that it generates."""

import tempfile
from functools import partial
from types import SimpleNamespace

from tensorflow.python.autograph.pyct import loader


def write_generated_source_in(folder: str) -> None:
    """AutoGraph removes its files in an exit hook, which a worker that leaves or is killed never runs.

    Assumes that its loader uses `tempfile` for nothing else.
    """
    loader.tempfile = SimpleNamespace(NamedTemporaryFile=partial(tempfile.NamedTemporaryFile, dir=folder))
