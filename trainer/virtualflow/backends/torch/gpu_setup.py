"""Whether PyTorch can use this worker's GPUs, and the settings under which they compute the same bits on every run."""

import logging
import os

import torch

from virtualflow.backends.torch.devices import TorchDevices, visible_gpus
from virtualflow.core import runtime
from virtualflow.core.cuda import presence
from virtualflow_api.bounds import MAX_NAME
from virtualflow_api.messages import GPU_UNUSED

log = logging.getLogger(__name__)

CUDNN_WORKSPACE_MEGABYTES = 1024
"""A convolution takes the first algorithm whose workspace it can get. Unlimited, that would follow the free memory."""


def check(given: bool) -> str | None:
    """Raises if a worker was `given` a GPU that it cannot use. Returns a warning if a GPU is merely there, unused."""
    return None if visible_gpus() else presence.explain_absence(given, obstacle)


def obstacle() -> str:
    """Returns why PyTorch finds no GPU."""
    if not torch.version.cuda:
        return f"PyTorch {torch.__version__} here is built without CUDA. Install a build with it."
    if cause := presence.driver_obstacle():
        return cause
    try:
        torch.cuda.init()
    except RuntimeError as error:  # It explains a driver that is too old, for example.
        return f"PyTorch cannot start CUDA {torch.version.cuda}: {str(error).strip().rstrip('.')}."
    return "The driver loads, but PyTorch counts no GPU."


def configure(exact: bool) -> None:
    """Keeps kernels from being chosen by their timing or by the free memory. Call it before any has run.

    CUBLAS_WORKSPACE_CONFIG is left alone. PyTorch gives each stream a workspace of its own, whose size follows from the
    GPU's model, and that makes cuBLAS deterministic.
    """
    if not (exact and visible_gpus()):
        return
    os.environ.setdefault("CUDNN_CONV_WSCAP_DBG", str(CUDNN_WORKSPACE_MEGABYTES))
    # Otherwise the compiler times several orders for each sum. Autograd's threads compile too, and only the variable is
    # sure to reach them. The call covers a compiler that the script has imported already.
    os.environ["TORCHINDUCTOR_DETERMINISTIC"] = "1"
    torch.use_deterministic_algorithms(True)
    stop_benchmarking()


def stop_benchmarking() -> None:
    """Turns `cudnn.benchmark` off, which many scripts set. Each worker would take the algorithm that it timed best."""
    if torch.backends.cudnn.benchmark and torch.are_deterministic_algorithms_enabled():
        torch.backends.cudnn.benchmark = False
        log.info("turning torch.backends.cudnn.benchmark off, since it gives other bits. vf.init(exact=False) keeps it")


def follow(parameters: list[torch.Tensor]) -> None:
    """Tells the core where a loop's parameters are. Call it before the loop's group forms."""
    job = runtime.current()
    devices = job.executor.backend.devices
    if not (parameters and isinstance(devices, TorchDevices)):
        return
    if idleness := devices.place(parameter.device for parameter in parameters):
        job.warn(GPU_UNUSED, idleness)
    elif devices.gpus:
        job.withdraw(GPU_UNUSED)
    if job.worker:
        job.worker.reporter.update(devices=devices.description[:MAX_NAME])
