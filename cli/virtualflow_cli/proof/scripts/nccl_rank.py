"""One rank of the check of NCCL. Its arguments are a file to report to, its rank, and the number of ranks."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from virtualflow.core import runtime
from virtualflow.core.backend import Backend
from virtualflow.core.comm.nccl_engine import NcclEngine, keep_on_loopback
from virtualflow.core.comm.nccl_exchange import NcclExchange
from virtualflow.core.errors import EngineError
from virtualflow.core.executor import Executor
from virtualflow.core.mapping.mapping import Mapping
from virtualflow_api.atomic_file import atomic_write
from virtualflow_cli.proof.scripts.reporting import report

ELEMENTS = 1 << 22
WAIT_SECONDS = 1
"""A transfer for which no peer comes is aborted after this long."""


class Rank:
    """Takes the core's NCCL engine through all that a job asks of it."""

    def __init__(self, backend: Backend, rank: int, size: int) -> None:
        keep_on_loopback()
        self._backend, self._rank, self._size = backend, rank, size
        self._engine = NcclEngine(backend, lambda seconds: None, self._on_hang)
        self._folder, self._number = Path(sys.argv[1]).parent, 0

    def run(self) -> None:
        if "obstacle" in (credentials := self._engine.credentials()):
            raise EngineError(f"NCCL cannot be used, because this process {credentials['obstacle']}")
        report({"loaded": f"NCCL {credentials['version']}"})
        report({"started": f"started in {self._form():.1f} s"})
        self._exchange([1] * self._size).check()
        if self._size > 1:
            self._compare_sums([1, 1])
            self._compare_sums([3, 2])
        report({"exchanged": "sums have the bits of one worker's" if self._size > 1 else "known answers came back"})

        self._meet("exchanged")
        if self._size == 1:
            self._engine.abort(self._number)
            self._must_fail(self._engine.confirm)
            report({"aborted": "aborted"})
        elif self._rank == 0:
            report({"aborted": f"a transfer that waited for its peer {self._abort_transfer()}"})
        self._meet("aborted")
        seconds = self._form()
        self._exchange([1] * self._size).check()
        report({"again": f"started again in {seconds:.1f} s"})

        if self._size > 1:
            self._meet("checked")
            if self._rank:
                os.kill(os.getpid(), signal.SIGKILL)
            ending, self._size = self._abort_transfer(), 1
            self._form()
            self._exchange([1]).check()
            report({"killed": f"one whose peer was killed {ending}, and the survivor went on"})
        self._engine.release()

    def _form(self) -> float:
        self._number += 1
        invitation = self._meet(f"group-{self._number}", b"" if self._rank else self._engine.invite())
        began = time.monotonic()
        self._engine.form(self._number, self._size, self._rank, invitation)
        return time.monotonic() - began

    def _exchange(self, counts: list[int]) -> NcclExchange:
        return NcclExchange(self._engine, self._backend, Mapping(counts), self._rank, lambda: None)

    def _compare_sums(self, counts: list[int]) -> None:
        mapping, executor, tensors = Mapping(counts), Executor(self._backend), self._backend.tensors
        cuda = self._backend.devices.cuda
        assert cuda

        def compute(node: int) -> list[object]:
            values = np.random.default_rng(node).standard_normal(ELEMENTS, np.float32)
            return [cuda.pin(tensors.from_host(values))[1]]

        nodes = mapping.virtual_nodes
        [total], _ = self._exchange(counts).sum(executor.sums(compute, mapping.nodes(self._rank), nodes), [0])
        [[alone]] = executor.sums(compute, range(nodes), nodes)
        if tensors.to_host(total).tobytes() != tensors.to_host(alone).tobytes():
            raise EngineError(f"the sum over shares of {counts} differs from one worker's")

    def _abort_transfer(self) -> str:
        """Starts a transfer in which the peer takes no part, and interrupts it as the operator would."""
        timer = threading.Timer(WAIT_SECONDS, self._engine.abort, [self._number])
        began = time.monotonic()
        timer.start()
        self._must_fail(self._engine.confirm)
        timer.cancel()
        late = time.monotonic() - began - WAIT_SECONDS
        return f"ended {late:.2f} s after its abort" if late > 0 else "failed by itself"

    def _must_fail(self, work: Callable[[], object]) -> None:
        try:
            work()
        except EngineError:
            return
        raise EngineError("an interrupted transfer gave a result")

    def _meet(self, name: str, value: bytes = b"") -> bytes:
        """Waits for all ranks to come here, and returns the first one's value."""
        paths = [self._folder / f"{name}-{rank}" for rank in range(self._size)]
        with atomic_write(paths[self._rank]) as file:
            file.write(value)
        while not all(path.exists() for path in paths):
            time.sleep(0.01)
        return paths[0].read_bytes()

    def _on_hang(self) -> None:
        print("EngineError: NCCL's abort did not return", file=sys.stderr, flush=True)
        os._exit(1)


def main() -> None:
    import virtualflow.torch as vf  # `Rank` runs on any back end.

    vf.init()
    Rank(runtime.current().executor.backend, *map(int, sys.argv[2:])).run()


if __name__ == "__main__":
    main()
