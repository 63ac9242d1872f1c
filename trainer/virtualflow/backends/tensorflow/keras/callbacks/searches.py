"""Running a KerasTuner search in a job.

Every worker runs the whole search, and a newcomer runs it from the top. A tuner that found another's files would skip
trials or delete them. So each worker searches in a folder of its own, and the chief copies the result to the script's.
"""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import tensorflow as tf

from virtualflow.backends.tensorflow.internals import imports, tuner
from virtualflow.core import codec, folders, runtime
from virtualflow.core.errors import FatalError

MARKER_FILE = "written-by-a-virtualflow-job"


def keep_apart() -> None:
    """Gives every tuner in a job a folder of its own, whether or not the script has imported KerasTuner yet."""
    imports.when_imported("keras_tuner", partial(tuner.relocate_projects, relocate=_relocate))


def _relocate(project: str, overwrite: bool) -> tuple[Path, Callable[[], None]] | None:
    if not runtime.is_in_job():
        return None
    has_files = tf.io.gfile.exists(project) and tf.io.gfile.listdir(project)
    if has_files and not overwrite and not tf.io.gfile.exists(f"{project}/{MARKER_FILE}"):
        raise FatalError(
            f"{project} holds files that no job has written, and a search in a job resumes only from the job's "
            "checkpoints. Give the tuner another project_name, or overwrite=True."
        )
    own = folders.scratch_dir() / f"search-{codec.checksum(project)[:16]}"
    return own, partial(_publish, own, project)


def _publish(own: Path, project: str) -> None:
    """Copies a search's files. The marker is written first and stays, since a newcomer may look for it at any time."""
    if not runtime.is_chief():
        return
    tf.io.gfile.makedirs(project)
    with tf.io.gfile.GFile(f"{project}/{MARKER_FILE}", "w") as file:
        file.write("A job that runs a search here replaces these files.\n")
    for name in set(tf.io.gfile.listdir(project)) - {MARKER_FILE}:
        (tf.io.gfile.rmtree if tf.io.gfile.isdir(path := f"{project}/{name}") else tf.io.gfile.remove)(path)
    for source in filter(Path.is_file, own.rglob("*")):
        tf.io.gfile.makedirs(os.path.dirname(target := f"{project}/{source.relative_to(own)}"))
        tf.io.gfile.copy(str(source), target, overwrite=True)
