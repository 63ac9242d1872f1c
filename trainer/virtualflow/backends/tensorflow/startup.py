"""`vf.init()`, which configures TensorFlow and hands it to the core as a back end."""

from functools import partial

import keras
import tensorflow as tf

from virtualflow.backends.tensorflow import determinism, gpu_usability, memory_pools, numerics, xla_cache
from virtualflow.backends.tensorflow.devices import TensorFlowDevices
from virtualflow.backends.tensorflow.internals.keras_models import report_weight_reads
from virtualflow.backends.tensorflow.internals.tf_autograph import write_generated_source_in
from virtualflow.backends.tensorflow.internals.tf_data import rename_cache_files
from virtualflow.backends.tensorflow.internals.tf_shuffles import expose_shuffle_seeds
from virtualflow.backends.tensorflow.tensors import TensorFlowTensors
from virtualflow.core import folders, runtime
from virtualflow.core.backend import Backend
from virtualflow.core.errors import FatalError
from virtualflow_api.messages import GPU_UNUSED


def init(seed: int = 0, exact: bool = True, *, xla: bool | None = None) -> None:
    """Seeds Python, NumPy, TensorFlow and Keras, and joins the job that started this process, if any.

    Call it before TensorFlow is first used. With `exact=False`, gradients are added in one buffer and by a stock
    all-reduce, and kernels that are not deterministic are allowed: the batch, the order of the data and
    elasticity stay, but runs no longer end with the same bits. `xla` says whether to compile steps wherever XLA can.
    By default that is done on GPUs, and with `exact=False` as `compile(jit_compile=...)` says.
    """
    worker = runtime.find_worker(exact)
    if xla not in (None, True, False):
        raise FatalError(f"xla is {xla!r}. Pass True or False, or leave it out.")
    with xla_cache.keeping_programs(runtime.shares_programs(worker)) as programs:
        unused = gpu_usability.check(given=bool(worker and worker.config.given_gpu))
    if worker and worker.config.engine == "tensorflow" and worker.config.virtual_nodes > 1:
        memory_pools.leave_room_for_nccl()
    determinism.configure(exact, xla)
    take_pool_headroom = memory_pools.pool_host_memory()
    keras.utils.set_random_seed(seed)
    expose_shuffle_seeds()
    likeness = partial(numerics.likeness, worker.config.id if worker else 0)
    tensors, devices = TensorFlowTensors(), TensorFlowDevices()
    backend = Backend(tensors, devices, numerics.describe, likeness, exact, take_pool_headroom, programs)
    job = runtime.start(backend, seed, worker)
    report_weight_reads(lambda: job.weight_reads.note(is_traced=not tf.executing_eagerly()))
    if worker:
        rename_cache_files(folders.cache_path)
    if folder := folders.worker_folder():
        write_generated_source_in(folder)
    if unused:
        job.warn(GPU_UNUSED, unused)
