"""Shares XLA's programs through the folder that a local job gives each worker, where those of the others lie ready.

XLA fails a compilation whose result it cannot store, and any folder can fill up. So XLA keeps them in TensorFlow's file
system in this process's memory, and they are copied in and out. That file system mistakes a file that is being written
for a whole one, which could harm only two devices that compile the same program.
"""

import atexit
import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf

from virtualflow_api.messages import COMPILED_PROGRAMS

_FLAGS = "TF_XLA_FLAGS"
_OWN = "ram://virtualflow-xla"
POLL_SECONDS = 0.25


@contextlib.contextmanager
def announcing(address: str) -> Iterator[None]:
    """Surrounds TensorFlow's first look at its devices, at which it reads its flags once and for all."""
    given = os.environ.get(_FLAGS)
    # XLA's key for a program does not name the GPU's model. And flags that do not begin with a dash name a file.
    is_possible = "," not in os.environ.get("CUDA_VISIBLE_DEVICES", "") and (given or "-").lstrip().startswith("-")
    if not (is_possible and _has_folder(address)):
        yield
        return
    os.environ[_FLAGS] = f"--tf_xla_persistent_cache_directory={_OWN} {given or ''}"  # The last counts.
    try:
        yield
    finally:
        del os.environ[_FLAGS]
        os.environ.update({} if given is None else {_FLAGS: given})


def share(address: str, kind: str) -> None:
    """Shares programs with those workers that are of this kind, which covers the hardware and the settings."""
    if not _has_folder(address):
        return
    folder, known, stop = Path(address, COMPILED_PROGRAMS, kind), set(), threading.Event()
    for path in folder.glob("*.pb"):
        with contextlib.suppress(OSError):
            program = path.read_bytes()
            with tf.io.gfile.GFile(f"{_OWN}/{path.name}", "wb") as file:
                file.write(program)
            known.add(path.name)

    def copy_out() -> None:
        while not stop.wait(POLL_SECONDS):
            for name in {os.path.basename(path) for path in tf.io.gfile.glob(f"{_OWN}/*.pb")} - known:
                known.add(name)
                _copy_out(name, folder)

    (thread := threading.Thread(target=copy_out, name="virtualflow-xla-cache", daemon=True)).start()
    # Python may crash if it ends while a thread is within TensorFlow. The last of these runs first.
    atexit.register(thread.join)
    atexit.register(stop.set)


def _has_folder(address: str) -> bool:
    return os.path.isabs(address) and Path(address, COMPILED_PROGRAMS).is_dir()


def _copy_out(name: str, folder: Path) -> None:
    """If this fails, a newcomer compiles the program itself."""
    partial = folder / "partial"
    with contextlib.suppress(OSError), tf.io.gfile.GFile(f"{_OWN}/{name}", "rb") as file:
        try:
            folder.mkdir(exist_ok=True)
            partial.write_bytes(file.read())
            partial.replace(folder / name)
        finally:
            partial.unlink(missing_ok=True)
