"""Has XLA keep the programs that it compiles, so that they can be given to a newcomer.

XLA fails a compilation whose result it cannot store, and any folder can fill up. So it keeps them in TensorFlow's file
system in this process's memory. That file system takes a name for present as soon as a longer one begins with it, as
that of XLA's partial file does. This could harm only two devices that compile the same program at once.
"""

import atexit
import contextlib
import os
import threading
from collections.abc import Iterator, Mapping

import tensorflow as tf

from virtualflow.core.cuda import driver

_FLAGS = "TF_XLA_FLAGS"
_FOLDER = "ram://virtualflow-xla"
_PARTIAL = f"{_FOLDER}/partial"


class XlaPrograms:
    """Implements `Programs`."""

    def __init__(self) -> None:
        # Python may crash if it ends while another thread is within TensorFlow.
        self._reading = threading.Lock()
        atexit.register(self._reading.acquire, timeout=10)

    def export(self, most_bytes: int) -> dict[str, bytes]:
        programs = {}
        with self._reading:
            for path in tf.io.gfile.glob(f"{_FOLDER}/*.pb"):
                with tf.io.gfile.GFile(path, "rb") as file:
                    if file.size() <= most_bytes:
                        programs[os.path.basename(path)] = file.read()
                        most_bytes -= file.size()
        return programs

    def adopt(self, programs: Mapping[str, bytes]) -> None:
        for name, program in programs.items():
            with tf.io.gfile.GFile(_PARTIAL, "wb") as file:
                file.write(program)
            tf.io.gfile.rename(_PARTIAL, f"{_FOLDER}/{name}", overwrite=True)


@contextlib.contextmanager
def keeping_programs(wanted: bool) -> Iterator[XlaPrograms | None]:
    """Surrounds TensorFlow's first look at its devices, at which it reads its flags once and for all."""
    given = os.environ.get(_FLAGS)
    # Flags that do not begin with a dash name a file. And XLA's key for a program does not name the GPU's model.
    if not (wanted and (given or "-").lstrip().startswith("-") and driver.gpu_count() < 2):
        yield None
        return
    os.environ[_FLAGS] = f"--tf_xla_persistent_cache_directory={_FOLDER} {given or ''}"  # The last counts.
    try:
        yield XlaPrograms()
    finally:
        del os.environ[_FLAGS]
        os.environ.update({} if given is None else {_FLAGS: given})
