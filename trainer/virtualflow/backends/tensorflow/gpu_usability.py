"""Whether TensorFlow can use the GPUs that this process has, and if not, why."""

import tensorflow as tf

from virtualflow.core.cuda import libraries, presence

_NEEDED = (
    "libcudart.so.12",
    libraries.CUBLAS,
    "libcublasLt.so.12",
    "libcufft.so.11",
    libraries.CUSOLVER,
    "libcusparse.so.12",
    libraries.CUDNN,
)
"""Every supported TensorFlow skips all GPUs unless it can load each of these."""
_INSTALL = "Install virtualflow[cuda], or build the image with --build-arg TENSORFLOW='tensorflow[and-cuda]'."


def check(given: bool) -> str | None:
    """Raises if a worker was `given` a GPU that it cannot use. Returns a warning if a GPU is merely there, unused."""
    if tf.config.get_visible_devices("GPU") or presence.is_declined():
        return None
    if tf.config.list_physical_devices("GPU"):
        return "The script has hidden this worker's GPU from TensorFlow, so it trains on the CPU."
    return presence.explain_absence(given, obstacle)


def obstacle() -> str:
    """Returns why TensorFlow lists no GPU. It logs no reason itself, so this takes the same steps."""
    if not tf.sysconfig.get_build_info().get("is_cuda_build"):
        return f"TensorFlow {tf.__version__} here is built without CUDA. {_INSTALL}"
    if cause := presence.driver_obstacle(libraries.MANAGEMENT):
        return cause
    for name in _NEEDED:
        try:
            libraries.load(name)
        except OSError as error:
            return f"TensorFlow cannot load {name}: {error}. {_INSTALL}"
    return (
        "The driver and the libraries load, but TensorFlow lists no GPU. If the script or a library looks for GPUs "
        "before `import virtualflow`, move that import up. Otherwise TensorFlow's log has the reason."
    )
