"""What `vf.init()` sets up, and the one door through which every `vf` call is run."""

import atexit
import logging
import os
import shutil
import tempfile
from functools import partial
from pathlib import Path

import keras
import tensorflow as tf

from virtualflow.backends.tensorflow import gpu_memory, gpu_usability, numerics
from virtualflow.backends.tensorflow.internals.keras_models import report_weight_reads
from virtualflow.backends.tensorflow.internals.tf_data import rename_cache_files
from virtualflow.backends.tensorflow.internals.tf_shuffles import expose_shuffle_seeds
from virtualflow.backends.tensorflow.step import host_memory
from virtualflow.backends.tensorflow.step.executor import Executor
from virtualflow.core import codec
from virtualflow.core.backend import Framework
from virtualflow.core.codec import Tree
from virtualflow.core.comm.connector import Engines
from virtualflow.core.data.file_caches import own_cache
from virtualflow.core.errors import FatalError
from virtualflow.core.group.solo_group import SoloGroup
from virtualflow.core.host.output_folders import unstored_output
from virtualflow.core.replay import Replayer
from virtualflow.core.task import Task
from virtualflow.core.worker.worker import ElasticWorker
from virtualflow_api.messages import GPU_UNUSED, IDLE_DEVICES

log = logging.getLogger(__name__)


class Runtime:
    def __init__(self, seed: int, exact: bool, xla: bool | None, worker: ElasticWorker | Replayer | None) -> None:
        self.seed = seed
        self.exact = exact
        self.xla = xla
        self.worker = worker
        self.devices = numerics.devices()
        self.executor = Executor(1 if "GPU" in self.devices[0] else numerics.cores(), self.devices, exact)
        self.virtual_nodes = worker.config.virtual_nodes if worker else None
        """The job's, or None outside a job."""
        self.global_batch_size = worker.config.global_batch_size if worker else None
        """The job's, if it sets one."""
        self.probe = worker.probe if worker else None
        """Set under `virtualflow check`."""
        self.calls = 0
        """The index of the next `vf` call. Calls made inside another do not count."""
        self.busy = False
        """True during a `vf` call. A call made then, from a callback, runs on this worker alone."""
        self.has_trained = False
        self.output: Path | None = None
        self.scratch: Path | None = None
        self._weight_reads: set[bool] = set()
        """For each way in which weights have been read since the last call ended: whether it was eager."""
        self._traces_weights = False
        """Whether the script has traced a function that reads weights. That can run at any time, and unseen."""

    def run(self, task: Task, virtual_nodes: int) -> Tree:
        """Runs a task to its end and returns its result, or the recorded one if the job is past this call."""
        if self.busy:
            return SoloGroup(virtual_nodes, self.executor).run(task)
        if not self.worker and (idleness := self.executor.idleness(range(virtual_nodes))):
            self.warn(IDLE_DEVICES, idleness)
        self.busy = True
        self.has_trained |= task.trained_model is not None
        try:
            result = self.worker.run(task) if self.worker else SoloGroup(virtual_nodes, self.executor).run(task)
        except Exception as error:
            self.calls += task.stop_for(error)  # Workers that pass such a call count it too.
            raise
        finally:
            self.busy = False
            self._weight_reads.clear()
        self.calls += 1
        return result

    def note_weight_read(self) -> None:
        self._weight_reads.add(tf.executing_eagerly())

    def checks_data(self) -> bool:
        """Whether the next call's fingerprint is to cover its data's values. Ask before its step is traced."""
        if self.busy or not self.worker:
            return False
        self._traces_weights |= False in self._weight_reads
        return self.worker.checks_data(self._traces_weights or bool(self._weight_reads))

    def may_write(self, path: str) -> bool:
        """A replay must not put earlier versions in the place of the job's files."""
        return not isinstance(self.worker, Replayer) or Path(path).is_relative_to(self.worker.request.scratch)

    def warn(self, reason: str, message: str) -> None:
        """Tells the job's owner, in the log and in the status. `reason` is one word in CamelCase."""
        if self.worker:
            self.worker.reporter.warn(reason, message)
        else:
            log.warning(message)


_runtime: Runtime | None = None


def current() -> Runtime:
    if _runtime is None:
        raise FatalError("Call vf.init() at the top of the script, before TensorFlow is first used.")
    return _runtime


def is_in_job() -> bool:
    """False before `vf.init`, too."""
    return _runtime is not None and _runtime.worker is not None


def init(seed: int = 0, exact: bool = True, *, xla: bool | None = None) -> None:
    """Seeds Python, NumPy, TensorFlow and Keras, and joins the job that started this process, if any.

    Call it before TensorFlow is first used. With `exact=False`, gradients are added in one buffer and by a stock
    all-reduce, and kernels that are not deterministic are allowed: the batch, the order of the data and
    elasticity stay, but runs no longer end with the same bits. `xla` says whether to compile steps wherever XLA can.
    By default that is done on GPUs, and with `exact=False` as `compile(jit_compile=...)` says.
    """
    global _runtime
    if _runtime and _runtime.worker:
        raise FatalError("vf.init() was called twice. In a job, call it once, at the top of the script.")
    if xla not in (None, True, False):
        raise FatalError(f"xla is {xla!r}. Pass True or False, or leave it out.")
    worker = ElasticWorker.from_environment() or Replayer.from_environment()
    if worker and worker.config.audit_steps and not exact:
        raise FatalError(
            "The job has audits, which compare bits, but the script has vf.init(exact=False). Remove one of the two."
        )
    if worker and worker.probe:
        worker.probe.wait_for_turn(worker.config.id)
    unused = gpu_usability.check(given=bool(worker and worker.config.given_gpu))
    if worker and worker.config.engine == "tensorflow" and worker.config.virtual_nodes > 1:
        gpu_memory.leave_room_for_nccl()
    numerics.configure(exact, xla)
    keras.utils.set_random_seed(seed)
    expose_shuffle_seeds()
    _runtime = Runtime(seed, exact, xla, worker)
    report_weight_reads(_runtime.note_weight_read)
    if unused:
        _runtime.warn(GPU_UNUSED, unused)
    executor = _runtime.executor
    if isinstance(worker, Replayer):
        rename_cache_files(lambda name: str(worker.request.scratch / f"cache-{codec.checksum(name)}"))
        worker.start(executor, numerics.describe)
    elif worker:
        rename_cache_files(lambda name: own_cache(name, worker.config.id))
        engines, devices = Engines(worker, executor), numerics.describe_devices()
        likeness = partial(numerics.likeness, worker.config.id)
        worker.start(
            Framework(executor, engines, devices, numerics.describe, allocate=host_memory.buffer, likeness=likeness)
        )


def is_chief() -> bool:
    """Whether this worker should write files here. Code under it runs at least once, though chiefs can change.

    In a callback, the other workers wait here until the chief has finished the hook, so that one can take its place.
    """
    worker = current().worker
    return worker.is_chief() if worker else True


def output_dir() -> Path:
    """A folder that outlives the workers, beside the checkpoints. With no storage, or outside a job, it is ./output."""
    runtime = current()
    if runtime.output is None:
        runtime.output = runtime.worker.open_output() if runtime.worker else unstored_output()
    return runtime.output


def worker_id() -> int:
    """This worker's number, which no other of the job has had, or 0 outside a job. Training must not depend on it."""
    worker = current().worker
    return worker.config.id if worker else 0


def scratch_dir() -> Path:
    """A folder of this worker's own, which is empty at first and ends with the worker."""
    runtime = current()
    if runtime.scratch is None:
        runtime.scratch = Path(tempfile.mkdtemp(prefix="virtualflow-scratch-", dir=_scratch_parent(runtime)))
        atexit.register(_remove_scratch, runtime.scratch, os.getpid())
    return runtime.scratch


def _remove_scratch(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # And not a forked child.
        shutil.rmtree(path, ignore_errors=True)


def _scratch_parent(runtime: Runtime) -> str | None:
    """A local worker's folder of sockets is removed even if the worker is killed. So is all of a pod."""
    listen = runtime.worker.config.listen if runtime.worker else ""
    return listen if listen.startswith("/") else None
