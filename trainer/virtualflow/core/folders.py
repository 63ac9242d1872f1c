"""Where a script's files go: the job's output folder, the worker's scratch folder, and its data caches."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path

from virtualflow.core import codec, runtime
from virtualflow.core.data.file_caches import own_cache
from virtualflow.core.host.output_folders import unstored_output
from virtualflow.core.replay import Replayer


def output_dir() -> Path:
    """A folder that outlives the workers, beside the checkpoints. With no storage, or outside a job, it is ./output."""
    job = runtime.current()
    if job.output is None:
        job.output = job.worker.open_output() if job.worker else unstored_output()
    return job.output


def scratch_dir() -> Path:
    """A folder of this worker's own, which is empty at first and ends with the worker."""
    job = runtime.current()
    if job.scratch is None:
        job.scratch = Path(tempfile.mkdtemp(prefix="virtualflow-scratch-", dir=worker_folder()))
        atexit.register(_remove_scratch, job.scratch, os.getpid())
    return job.scratch


def worker_folder() -> str | None:
    """Returns a local worker's folder of sockets, which is removed even if the worker is killed, as all of a pod is."""
    worker = runtime.current().worker
    return worker.config.listen if worker and worker.config.listen.startswith("/") else None


def _remove_scratch(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked child must leave it alone.
        shutil.rmtree(path, ignore_errors=True)


def may_write(path: str) -> bool:
    """Returns false if this is a replay, and the path could be one of the job's files, which must stay."""
    worker = runtime.current().worker
    return not isinstance(worker, Replayer) or Path(path).is_relative_to(worker.request.scratch)


def cache_path(path: str) -> str:
    """Returns where this worker keeps a data cache that the script has named, so that no two workers share one."""
    worker = runtime.current().worker
    if isinstance(worker, Replayer):
        return str(worker.request.scratch / f"cache-{codec.checksum(path)}")
    return own_cache(path, worker.config.id) if worker else path
