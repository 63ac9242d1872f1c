"""`virtualflow export`."""

import logging
from argparse import Namespace

import virtualflow.public  # noqa: F401  Says so if TensorFlow or Keras is missing, or cannot be used.
from virtualflow.checkpoint import format
from virtualflow.checkpoint.folder import Folder
from virtualflow.checkpoint.store import SUFFIX, checkpoint_names, read_newest
from virtualflow.codec import Tree
from virtualflow.keras.export import export_weights
from virtualflow_operator.local.folder import LocalError

log = logging.getLogger("virtualflow.export")  # Under the trainer's logger, whose handler writes to standard error.


def main(arguments: Namespace) -> int:
    if not arguments.output.name.endswith(".weights.h5"):
        raise LocalError(f"Keras needs a weights file's name to end in .weights.h5, but got {arguments.output}.")
    try:
        checkpoint = _read(arguments.source)
        export_weights(_last_trained(checkpoint), arguments.output)
    except format.Corrupt as error:
        raise LocalError(f"{arguments.source} is damaged, or is no checkpoint: {error}") from None
    except (ValueError, ImportError) as error:
        raise LocalError(str(error)) from None
    print(f"Wrote the weights at step {checkpoint['step']} to {arguments.output}")
    return 0


def _read(source: str) -> Tree:
    if source.endswith(SUFFIX):
        parent, slash, name = source.rpartition("/")
        with Folder(parent + slash or ".").open(name) as file:
            return format.read(file.read())
    top = Folder(source)
    for folder in (top, top / "checkpoints", *(top / name / "checkpoints" for name in reversed(top.names()))):
        if checkpoint_names(folder):
            return read_newest(folder, log.warning)
    raise LocalError(
        f"There is no checkpoint in {source}. Give a job's folder, or a {SUFFIX} file. A job writes its first at the "
        "end of a fit, when it is stopped, or after --checkpoint-every seconds."
    )


def _last_trained(checkpoint: Tree) -> Tree:
    calls = [*checkpoint["journal"]["records"], checkpoint]
    return next((call["parts"] for call in reversed(calls) if "model" in (call.get("parts") or {})), {})
