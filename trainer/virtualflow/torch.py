"""Elastic PyTorch training that ends with the same weights, bit for bit, on any number of workers."""

import importlib.util
from typing import TYPE_CHECKING, Any

if not importlib.util.find_spec("torch"):
    raise ModuleNotFoundError(
        "virtualflow.torch needs PyTorch. In VirtualFlow's folder, run: pip install '.[torch]'", name="torch"
    )

from virtualflow.backends.torch import savers
from virtualflow.backends.torch.data.loader import DataLoader
from virtualflow.backends.torch.loop.backward import backward
from virtualflow.backends.torch.loop.epochs import epochs
from virtualflow.backends.torch.loop.evaluate import evaluate
from virtualflow.backends.torch.startup import init
from virtualflow.backends.torch.state.digest import digest
from virtualflow.core import tracebacks
from virtualflow.core.folders import output_dir, scratch_dir
from virtualflow.core.runtime import is_chief, worker_id
from virtualflow.core.script_state import track

if TYPE_CHECKING:
    from virtualflow.backends.torch.huggingface.trainer import Trainer

__all__ = [
    "DataLoader",
    "Trainer",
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

init = tracebacks.with_short_tracebacks(init)
backward = tracebacks.with_short_tracebacks(backward)
evaluate = tracebacks.with_short_tracebacks(evaluate)
tracebacks.frameworks.append(tracebacks.Framework({"torch"}))
savers.register()


def __getattr__(name: str) -> Any:
    """Loads `Trainer` when it is first used, since transformers is optional and takes seconds to import."""
    if name != "Trainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if missing := [each for each in ("transformers", "accelerate") if not importlib.util.find_spec(each)]:
        raise ModuleNotFoundError(
            f"vf.Trainer needs more packages. Run: pip install {' '.join(missing)}", name=missing[0]
        )
    from virtualflow.backends.torch.huggingface.trainer import Trainer

    return Trainer
