"""`vf.init()`, which configures PyTorch and hands it to the core as a back end."""

import random

import numpy as np
import torch

from virtualflow.backends.torch import gpu_setup, numerics
from virtualflow.backends.torch.devices import TorchDevices
from virtualflow.backends.torch.internals import compiler
from virtualflow.backends.torch.tensors import TorchTensors
from virtualflow.core import processor, runtime
from virtualflow.core.backend import Backend
from virtualflow.core.errors import FatalError
from virtualflow_api.messages import GPU_UNUSED


def init(seed: int = 0, exact: bool = True) -> None:
    """Seeds Python, NumPy and PyTorch, and joins the job that started this process, if any.

    Call it before the model is built. PyTorch gets one thread, since its bits depend on their number: to use more, call
    `torch.set_num_threads` afterwards, with a number that is the same on every machine. With `exact=False`, gradients
    are added in any order, and kernels that are not deterministic are allowed: the batch, the order of the data and
    elasticity stay, but runs no longer end with the same bits.
    """
    worker = runtime.find_worker(exact)
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or not 0 <= seed < 2**32:
        raise FatalError(f"seed is {seed!r}. Pass a whole number from 0 to 2**32 - 1.")
    unused = gpu_setup.check(given=bool(worker and worker.config.given_gpu))
    _configure(exact)
    gpu_setup.configure(exact)
    compiler.fix_compilation()
    random.seed(seed := int(seed))
    np.random.seed(seed)
    torch.manual_seed(seed)
    devices = TorchDevices()
    backend = Backend(TorchTensors(devices), devices, numerics.describe, processor.describe, exact)
    job = runtime.start(backend, seed, worker)
    if unused:
        job.warn(GPU_UNUSED, unused)


def _configure(exact: bool) -> None:
    torch.set_num_threads(1)
    # Unlike `use_deterministic_algorithms`, this does not import the compiler, which takes seconds.
    torch.set_deterministic_debug_mode("error" if exact else "default")
    # Filling every `torch.empty` costs a pass over the memory, and only helps code that reads what it never wrote.
    torch.utils.deterministic.fill_uninitialized_memory = False
