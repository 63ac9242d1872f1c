"""What the doctor's scripts do alike for every framework."""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np

from virtualflow.core import runtime
from virtualflow.core.comm.nccl_engine import NcclEngine, keep_on_loopback
from virtualflow.core.errors import EngineError
from virtualflow_cli.local.folder import JobFolder

Finding = tuple[str, str, str]


def exact_product() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns two matrices and the ReLU of their product. Products of small integers are exact, even in TF32."""
    left, right = np.random.default_rng(0).integers(-8, 8, (2, 64, 64)).astype("float32")
    return left, right, np.maximum(left @ right, 0)


def write_findings(findings: list[Finding], gpus: int) -> None:
    """Adds the settings and a check of NCCL, and writes all as JSON to the file that the command line names."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus))))
    steering = {name: value for name, value in sorted(os.environ.items()) if name.startswith(("NCCL_", "CUDA_"))}
    numerics = runtime.current().executor.backend.numerics()
    settings = numerics | steering | {"LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")}
    seen = {
        "settings": {name: value for name, value in settings.items() if value},
        "gpus": listed.split(",")[:gpus],
        "findings": [*findings, *([_nccl()] if gpus else [])],
    }
    Path(sys.argv[1]).write_text(json.dumps(seen))


def wait_for_all_workers() -> None:
    """Slows a job's steps down until all workers have joined, since these models train faster than a worker starts."""
    if sys.argv[2:]:
        job = JobFolder(Path(sys.argv[2])).store.read()
        if job.status.replicas < job.spec.replicas:
            time.sleep(2)


def _nccl() -> Finding:
    keep_on_loopback()
    engine = NcclEngine(runtime.current().executor.backend, lambda seconds: None, lambda: os._exit(1))
    credentials = engine.credentials()
    if "obstacle" in credentials:
        is_expected = "MIG" in credentials["obstacle"]
        return "skipped" if is_expected else "FAILED", "NCCL", f"this worker {credentials['obstacle']}"
    try:
        engine.form(1, 1, 0, engine.invite())
        engine.confirm()
        engine.release()
    except EngineError as error:
        return "FAILED", "NCCL", f"{credentials['version']}: {error}"
    return "ok", "NCCL", f"{credentials['version']} starts on the first GPU"
