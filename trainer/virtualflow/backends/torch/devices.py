"""The device on which a worker runs its virtual nodes, as the core's `Devices`."""

from contextlib import AbstractContextManager, nullcontext

from virtualflow.core.task import Summands


class TorchDevices:
    """Implements `Devices`. Virtual nodes run in turn on the script's thread, since threads share one generator."""

    count = 1
    threads = 1
    description = "CPU"
    cuda = None

    def using(self, device: int) -> AbstractContextManager[object]:
        return nullcontext()

    def bring_home(self, summands: Summands) -> Summands:
        return summands

    def synchronize(self) -> None:
        pass
