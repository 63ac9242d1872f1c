"""What a worker says when it has a GPU that its framework does not use."""

import os
from collections.abc import Callable
from pathlib import Path

from virtualflow.core.cuda import driver, libraries
from virtualflow.core.errors import FatalError

_OPT_OUT = "To choose the CPU, set CUDA_VISIBLE_DEVICES to the empty string."


def is_declined() -> bool:
    """Returns whether the user has chosen the CPU."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible is not None and not _names_a_gpu(visible)


def seems_present() -> bool:
    """Returns whether the environment or a device file suggests that this process has a GPU."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return _names_a_gpu(visible)
    # The device plugin sets this. If the pod's runtime is not NVIDIA's, it is all that the container gets.
    return _names_a_gpu(os.environ.get("NVIDIA_VISIBLE_DEVICES", "")) or any(Path("/dev").glob("nvidia[0-9]*"))


def explain_absence(given: bool, obstacle: Callable[[], str]) -> str | None:
    """Call this if the framework finds no GPU. It raises if the worker was `given` one, and may return a warning."""
    if is_declined():
        return None
    if given:
        raise FatalError(f"This worker was given a GPU, and cannot use it. {obstacle()} {_OPT_OUT}", "GpuUnusable")
    if seems_present():
        return (
            f"A GPU is present or named in the environment, but this process trains on the CPU. {obstacle()} {_OPT_OUT}"
        )
    return None


def driver_obstacle(*parts: str) -> str | None:
    """Returns why the driver offers no GPU or lacks one of these libraries, or None if all is well."""
    try:
        driver.Gpu(0)
        for name in parts:
            libraries.load(name)
    except OSError as error:
        return f"NVIDIA's driver is missing or has no GPU for it: {error}."
    return None


def _names_a_gpu(visible_devices: str) -> bool:
    return visible_devices.strip()[:1].isdigit() or visible_devices.startswith(("GPU-", "MIG-"))
