"""Ending an NCCL communicator, whatever the thread that uses it is doing."""

import threading
from collections.abc import Callable

from virtualflow.core.cuda import nccl
from virtualflow.core.cuda.driver import Gpu

ABORT_SECONDS = 30
"""A worker whose communicator has not ended this long after it was told to exits."""


class Watchdog:
    """Aborts the communicator of one group, and calls `on_hang` if that takes too long.

    NCCL's kernel waits for a dead peer for ever, and so does any CUDA call that waits for the whole GPU, such as one
    that frees memory. The training thread may be in such a call, so the abort cannot be left to it.
    """

    def __init__(self, number: int, gpu: Gpu, communicator: nccl.Communicator, on_hang: Callable[[], None]) -> None:
        self.number = number
        self.communicator = communicator
        self.lock = threading.RLock()
        """Whoever calls the communicator holds this, and lets go of it soon after the group is interrupted."""
        self._gpu, self._on_hang = gpu, on_hang
        self._is_ending = False

    def end_soon(self) -> None:
        """Has another thread abort the communicator."""
        if not self._is_ending:
            self._is_ending = True
            threading.Thread(target=self.end, name="virtualflow-nccl-abort", daemon=True).start()

    def end(self) -> None:
        """Returns when the communicator has been aborted, and nothing writes to its last transfer's buffers."""
        timer = threading.Timer(ABORT_SECONDS, self._on_hang)
        timer.start()
        with self.lock, self._gpu.current():
            self.communicator.abort()  # If this fails, the GPU is in no state to go on, so the timer stays.
        timer.cancel()
