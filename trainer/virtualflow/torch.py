"""Elastic PyTorch training that ends with the same weights, bit for bit, on any number of workers."""

import importlib.util

if not importlib.util.find_spec("torch"):
    raise ModuleNotFoundError(
        "virtualflow.torch needs PyTorch. In VirtualFlow's folder, run: pip install '.[torch]'", name="torch"
    )

from virtualflow.backends.torch import savers
from virtualflow.backends.torch.data.loader import DataLoader
from virtualflow.backends.torch.loop.epochs import epochs
from virtualflow.backends.torch.loop.evaluate import evaluate
from virtualflow.backends.torch.startup import init
from virtualflow.backends.torch.state.digest import digest
from virtualflow.backends.torch.step.backward import backward
from virtualflow.core.runtime import is_chief, output_dir, scratch_dir, worker_id
from virtualflow.core.script_state import track

__all__ = [
    "DataLoader",
    "backward",
    "digest",
    "epochs",
    "evaluate",
    "init",
    "is_chief",
    "output_dir",
    "scratch_dir",
    "track",
    "worker_id",
]

savers.register()
