"""Whether TensorFlow can use the GPUs that this process has, and if not, why."""

import os
from pathlib import Path

import tensorflow as tf

from virtualflow.core.cuda import driver, libraries
from virtualflow.core.errors import FatalError

_INSTALL = "Install virtualflow[cuda], or build the image with --build-arg TENSORFLOW='tensorflow[and-cuda]'."
_OPT_OUT = "To choose the CPU, set CUDA_VISIBLE_DEVICES to the empty string."


def check(given: bool) -> str | None:
    """Raises if a worker was `given` a GPU that it cannot use. Returns a warning if a GPU is merely there, unused."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if tf.config.get_visible_devices("GPU") or (visible is not None and not names_a_gpu(visible)):
        return None
    if tf.config.list_physical_devices("GPU"):
        return "The script has hidden this worker's GPU from TensorFlow, so it trains on the CPU."
    if given:
        raise FatalError(f"This worker was given a GPU, and cannot use it. {obstacle()} {_OPT_OUT}", "GpuUnusable")
    if seems_present():
        return (
            f"A GPU is present or named in the environment, but this process trains on the CPU. {obstacle()} {_OPT_OUT}"
        )
    return None


def names_a_gpu(visible_devices: str) -> bool:
    return visible_devices.strip()[:1].isdigit() or visible_devices.startswith(("GPU-", "MIG-"))


def seems_present() -> bool:
    """Returns whether the environment or a device file suggests that this process has a GPU."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return names_a_gpu(visible)
    # The device plugin sets this. If the pod's runtime is not NVIDIA's, it is all that the container gets.
    return names_a_gpu(os.environ.get("NVIDIA_VISIBLE_DEVICES", "")) or any(Path("/dev").glob("nvidia[0-9]*"))


def obstacle() -> str:
    """Returns why TensorFlow lists no GPU. It logs no reason itself, so this takes the same steps."""
    if not tf.sysconfig.get_build_info().get("is_cuda_build"):
        return f"TensorFlow {tf.__version__} here is built without CUDA. {_INSTALL}"
    try:
        driver.Gpu(0)
        libraries.load(libraries.MANAGEMENT)
    except OSError as error:
        return f"NVIDIA's driver is missing or has no GPU for it: {error}."
    for name in libraries.NEEDED:
        try:
            libraries.load(name)
        except OSError as error:
            return f"TensorFlow cannot load {name}: {error}. {_INSTALL}"
    return (
        "The driver and the libraries load, but TensorFlow lists no GPU. If the script or a library looks for GPUs "
        "before `import virtualflow`, move that import up. Otherwise TensorFlow's log has the reason."
    )
