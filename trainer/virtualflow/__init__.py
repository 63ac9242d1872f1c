"""Elastic Keras training that ends with the same weights, bit for bit, on any number of workers.

For PyTorch, import `virtualflow.torch` instead.
"""

import importlib.util
from typing import TYPE_CHECKING, Any

from virtualflow.core import logs
from virtualflow.core.cuda import libraries

if TYPE_CHECKING:
    from virtualflow.backends.tensorflow.public import *  # noqa: F403

# ruff: noqa: F405
__all__ = [
    "Examples",
    "TFRecords",
    "apply_gradients",
    "digest",
    "evaluate",
    "fit",
    "init",
    "is_chief",
    "output_dir",
    "predict",
    "scratch_dir",
    "track",
    "train",
    "worker_id",
]

logs.install()
# TensorFlow 2.21.0 leaves this one wheel out of its search path. PyTorch finds its own, and another cuSOLVER would
# bring another cuBLAS with it.
libraries.preload(*[libraries.CUSOLVER] if importlib.util.find_spec("tensorflow") else [])


def __getattr__(name: str) -> Any:
    """TensorFlow is imported with the first public name, so that the core's modules can be used without it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    public = importlib.import_module("virtualflow.backends.tensorflow.public")
    globals().update({each: getattr(public, each) for each in __all__})
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
