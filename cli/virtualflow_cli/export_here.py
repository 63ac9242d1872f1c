"""Exports the weights of a checkpoint that this machine can read."""

import importlib.util
import logging
from collections.abc import Callable
from pathlib import Path

from virtualflow.core.checkpoint import format
from virtualflow.core.checkpoint.frozen import COPY_THEM, FrozenFiles, Incomplete
from virtualflow.core.checkpoint.store import AFTER_NAN, SUFFIX, VOID, checkpoint_names, newest_jobs_first, read_newest
from virtualflow.core.checkpoint.weights import are_finite, last_trained
from virtualflow.core.codec import Tree
from virtualflow.core.storage.folder import Folder
from virtualflow_cli import frameworks
from virtualflow_cli.errors import UserError

log = logging.getLogger("virtualflow.export")  # The trainer's logger, its parent, writes to standard error.


def export_here(source: str, output: Path) -> str:
    """Writes the weights of the checkpoint or job that `source` names, and returns a line that says so."""
    export_weights = _exporter(output)
    try:
        checkpoint = _read(source)
        written = export_weights(last_trained(checkpoint), output) or [output]
    except Incomplete as error:
        raise UserError(f"{source} is not whole: {error}. {COPY_THEM}") from None
    except format.Corrupt as error:
        raise UserError(f"{source} is damaged, or is no checkpoint: {error}") from None
    except (ValueError, ImportError) as error:
        raise UserError(str(error)) from None
    return f"Wrote the weights at step {checkpoint['step']} to {' and '.join(map(str, written))}"


def _exporter(output: Path) -> Callable[[Tree, Path], list[Path] | None]:
    """Imports the back end that writes a file of this name, and returns its function for that.

    PyTorch's writes a file for each model, and returns their paths.
    """
    if frameworks.of_weights_file(output) == frameworks.TORCH:
        from virtualflow.backends.torch import export as torch_export

        return torch_export.export_weights
    if not importlib.util.find_spec("tensorflow"):
        raise UserError(
            "A .weights.h5 file is for Keras, and needs tensorflow, which is not installed. Install `virtualflow`, or "
            f"for a PyTorch job name a {frameworks.TORCH.weights_suffix} file."
        )
    import virtualflow.backends.tensorflow.public  # noqa: F401  This import explains an unusable TensorFlow.
    from virtualflow.backends.tensorflow.keras.state.export import export_weights

    return export_weights


def _read(source: str) -> Tree:
    """Returns the checkpoint in a file, or the newest usable one in a job's folder."""
    if source.endswith(SUFFIX + VOID):
        log.warning("An audit has set this checkpoint aside, since a worker that computed wrongly had a part in it.")
    if source.endswith((SUFFIX, SUFFIX + VOID)):
        parent, slash, name = source.rpartition("/")
        with (beside := Folder(parent + slash or ".")).open(name) as file:
            checkpoint = FrozenFiles(beside).get(format.read(file.read()))
        if step := checkpoint.get("non_finite_step"):
            log.warning(f"The loss was not finite at step {step}, before this checkpoint.")
        return checkpoint
    top = Folder(source)
    for folder in (top, top / "checkpoints", *(top / name / "checkpoints" for name in newest_jobs_first(top))):
        if checkpoint_names(folder):
            return _newest_usable(folder)
    raise UserError(
        f"There is no checkpoint in {source}. Give a job's folder, or a {SUFFIX} file. A job writes its first at the "
        "end of training, when it is stopped, or after --checkpoint-every seconds."
    )


def _newest_usable(folder: Folder) -> Tree:
    """Returns the newest checkpoint whose weights are finite, and warns if the loss was ever not finite."""
    newest = read_newest(folder, log.warning)
    if not (step := newest.get("non_finite_step")):
        return newest
    fact = f"The loss was not finite at step {step}"
    if are_finite(newest):
        log.warning(f"{fact}, but the weights at step {newest['step']} are.")
        return newest
    earlier = [name for name in checkpoint_names(folder) if AFTER_NAN not in name]
    for index in range(len(earlier)):
        if are_finite(checkpoint := read_newest(folder, log.warning, earlier[index:])):
            log.warning(f"{fact}, nor are the later weights. These are from the last checkpoint before that.")
            return checkpoint
    raise UserError(
        f"{fact}, nor are the later weights, and there is no earlier checkpoint. To export them all the same, give "
        f"a {SUFFIX} file in {folder.url}."
    )
